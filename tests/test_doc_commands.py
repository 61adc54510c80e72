"""Every `oracle` command of the docs runs as it is written.

The built-in data inputs, the pretrained models and the recipes are replaced by tiny ones, and a study is only
planned. test_import.py runs the lines for each source of features, and test_texts.py those of text.md.
The walk-through runs in order, on its own outputs.
"""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from generated_docs import DOCS
from helpers import make_dump, write_images
from PIL import Image
from torchvision.transforms import v2

from openset_oracle.datasets import built_in
from openset_oracle.extraction.pretrained import PretrainedModel
from openset_oracle.featurestore import export, open_store
from openset_oracle.scoring import fit_detector
from openset_oracle.training import extract, planning, train

CLASSES = {
    "fashion-mnist": "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot",
    "cifar10": "airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck",
    "cifar100": "apple,bus,cattle,leopard,motorcycle,pickup_truck,rocket,tractor,whale,wolf",
}
WALKTHROUGH = DOCS / "walkthrough.md"
PAGES = [DOCS.parent / "README.md", *sorted(set(DOCS.glob("*.md")) - {WALKTHROUGH})]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


def find_commands():
    pages_by_command = {}
    for page in sorted(PAGES, key=lambda page: page.name != "text.md"):
        for block in find_code_blocks(page, "sh"):
            lines = re.sub(r"(?m)^# .*\noracle import .*", "", block).replace("\\\n", " ").splitlines()
            for arguments in (shlex.split(line.partition(" > ")[0], comments=True) for line in lines):
                if arguments[:1] == ["oracle"]:
                    pages_by_command.setdefault(shlex.join(arguments[1:]), page)
    return [(command, page) for command, page in pages_by_command.items() if page.name != "text.md"]


def make_tiny_dataset(name, *_):
    generator, labels = np.random.default_rng(list(name.encode())), np.arange(500) % 10
    pixels = generator.integers(0, 200, (10, 8, 8, 3))[labels] + generator.integers(0, 55, (500, 8, 8, 3))
    names = tuple(CLASSES.get(name, ",".join("0123456789")).split(","))
    return built_in._make_dataset(name, pixels.astype("u1"), labels, names, 400)


def make_tiny_model(name, image_size):
    prepare = v2.Compose([v2.Resize((2, 2)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    return PretrainedModel(torch.nn.Flatten(), "output", prepare, prepare, None, [], "2 x 2")


def shrink_recipes(patch):
    settings = {"epochs": 1, "min_steps": 0, "width": 0.03, "precision": "float32"}
    resolve = planning.resolve_batch_size_and_epochs
    patch.setattr(
        planning,
        "resolve_batch_size_and_epochs",
        lambda recipe, rows: resolve(recipe.override(settings), rows),
    )


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """A directory with the files that the commands name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("inputs"))
        patch.setattr(built_in, "_load_torchvision", make_tiny_dataset)
        patch.setattr("openset_oracle.extraction.named_model.load_pretrained", make_tiny_model)
        shrink_recipes(patch)

        write_images("photos", {"cat": (200, 0, 0), "dog": (0, 200, 0), "fox": (0, 0, 200), "owl": 90}, 12)
        write_images(".", {"clutter": 30, "textures": 220}, 8)
        write_images("cifar10/train", {str(label): 20 * label for label in range(10)}, 10)
        write_images("cifar10/test", {str(label): 20 * label for label in range(10)}, 2)
        shutil.copy("photos/cat/0.png", "cat.jpg")
        for name, options in {
            "run": {},
            "all": {"all_classes": True},
            "a": {"seed": 1},
            "b": {"seed": 2},
        }.items():
            train("fashion-mnist", f"{name}.h5", **options)
        train("cifar10", "plane.h5", known="airplane", objective="compact", outliers="cifar100")
        shutil.copytree("textures", "tin")
        extract("run.h5", "mnist", "many.h5", unknown=["svhn", "cifar100", "tin"])
        for name in ("b.npz", "dump.npz"):
            export("b.h5", name)
        shutil.copy("run.h5", "small.h5")
        train("fashion-mnist", "layers.h5", layers="all")
        fit_detector("run.h5").save("detector.h5")
        shutil.copy("detector.h5", "adapted.h5")
        np.save("new.npy", open_store("run.h5").read("test")[:5])
        np.save("scores.npy", open_store("run.h5").read("test").sum(axis=1))
        write_features(make_dump())
        yield Path.cwd()


def write_features(dump):
    latents, test_labels = dump["test_latents"], dump["test_labels"]
    inputs = {
        "a": (dump["train_latents"], dump["train_labels"]),
        "b": (latents[test_labels < 3], test_labels[test_labels < 3]),
    }
    for name, (rows, labels) in (
        inputs
        | {
            "v": (dump["val_latents"][dump["val_labels"] < 3], None),
            "c": (latents[test_labels == 3], None),
            "d": (latents[test_labels == 4], None),
        }
    ).items():
        np.save(name, rows)
        torch.save(torch.tensor(rows), f"{name}.pt")
        if labels is not None:
            torch.save(torch.tensor(labels), f"y{name}.pt")
    torch.save({f"fc.{part}": torch.tensor(dump[f"head_{part}"]) for part in ("weight", "bias")}, "model.pt")
    names = np.array(["cat", "dog", "fox", "owl", "yak"])
    pd.DataFrame(latents).assign(
        label=names[test_labels], patient=[f"p{label}{row % 9}" for row, label in enumerate(test_labels)]
    ).to_csv("table.csv")


@pytest.mark.parametrize(("line", "page"), find_commands(), ids=lambda value: getattr(value, "name", value))
def test_a_command_of_the_docs(line, page, input_directory, oracle):
    arguments = shlex.split(line)
    for path in input_directory.iterdir():
        Path(path.name).symlink_to(path)
    if "-o" in arguments:
        output = Path(arguments[arguments.index("-o") + 1])
        for path in (output, output.with_suffix(".safetensors")):
            path.unlink(missing_ok=True)
    if "--class-group" in arguments:
        Path("many.h5").replace("run.h5")
    for name in (argument for argument in arguments if argument.endswith(".toml")):
        Path(name).write_text(
            next(block for block in find_code_blocks(page, "toml") if name in block.partition("\n")[0])
        )
    if "--slurm" in arguments and not shutil.which("sbatch"):
        pytest.skip("Slurm is not installed")
    status, output, errors = oracle(
        *arguments, *(["--dry-run"] if arguments[0] in ("sweep", "exposure") else [])
    )
    assert status == 0, errors
    assert output or Path(arguments[arguments.index("-o") + 1]).is_file()


def test_the_walkthrough_runs_in_order(oracle, monkeypatch, capsys):
    for module in ("named_model", "new_images"):
        monkeypatch.setattr(f"openset_oracle.extraction.{module}.load_pretrained", make_tiny_model)
    shrink_recipes(monkeypatch)
    colors = np.random.default_rng(0).integers(30, 225, (10, 3))
    class_colors = dict(zip(CLASSES["cifar10"].split(","), colors, strict=True))
    write_images("photos", class_colors, 40)
    write_images("new", class_colors, 10)
    Path("inbox").mkdir()
    for name in ("cat", "ship"):
        Image.new("RGB", (8, 8), tuple(class_colors[name])).save(f"inbox/{name}.png")

    for line in "".join(find_code_blocks(WALKTHROUGH, "sh")).splitlines():
        status, _, errors = oracle(*shlex.split(line)[1:])
        assert status == 0, errors
    for code in find_code_blocks(WALKTHROUGH, "python"):
        exec(code, {})
    assert capsys.readouterr().out.endswith(find_code_blocks(WALKTHROUGH, "text")[-1])
