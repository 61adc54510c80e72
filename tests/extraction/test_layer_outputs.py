"""`--layers`, and the image models of transformers."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from helpers import write_images
from numpy.testing import assert_allclose
from PIL import Image

from openset_oracle.extraction.pretrained import load_pretrained
from openset_oracle.extraction.transformers_models import load_transformers_model
from openset_oracle.featurestore import InputError, open_store
from openset_oracle.scoring import fit_detector
from openset_oracle.training import extract, train
from openset_oracle.training.layer_outputs import resolve_layers

pytestmark = pytest.mark.usefixtures("in_empty_directory")
TRANSFORMER_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}


@pytest.fixture
def photos():
    write_images("photos", {"a": 40, "b": 120, "c": 200}, 8, side=20)


def save_model(name):
    """Save a tiny model of the architecture `name`, and return it with its processor."""
    torch.manual_seed(0)
    if name == "dinov2":
        model = transformers.Dinov2Model(transformers.Dinov2Config(**TRANSFORMER_SIZES))
        processor = transformers.BitImageProcessor(
            size={"shortest_edge": 18}, crop_size={"height": 16, "width": 16}
        )
    elif name == "vit":
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(**TRANSFORMER_SIZES, intermediate_size=16)
        )
        processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        model, processor = (
            transformers.ResNetForImageClassification(config),
            transformers.ConvNextImageProcessor(size={"shortest_edge": 32}),
        )
    model.save_pretrained(f"models/{name}")
    processor.save_pretrained(f"models/{name}")
    return model.eval(), processor


@pytest.mark.parametrize("name", ["dinov2", "vit", "resnet"])
def test_transformers_model_gives_its_own_pooled_output_and_hidden_states(name, photos):
    model, processor = save_model(name)
    store = open_store(extract(f"models/{name}", "photos", "run.h5", known="a,b", layers="all"))
    paths = [Path("photos", path) for path in store.splits["test"].ids]
    with torch.no_grad():
        outputs = model.base_model(
            **processor([Image.open(path) for path in paths], return_tensors="pt"), output_hidden_states=True
        )
    pool = (lambda maps: maps.mean(dim=(2, 3))) if name == "resnet" else (lambda tokens: tokens[:, 0])
    assert_allclose(store.read("test"), pool(outputs.last_hidden_state), atol=1e-4)
    assert len(store.layers) == 2
    assert_allclose(
        store.read("test", f"layers/{store.layers[0]}"), pool(outputs.hidden_states[1]), atol=1e-4
    )

    extract(f"models/{name}", "photos", "resized.h5", known="all", image_size=24)
    resized, detector = open_store("resized.h5"), fit_detector("resized.h5", "centre", keep=0.5)
    assert len(resized.known) == 3
    assert not np.allclose(resized.read("test"), store.read("test"), atol=1e-3)
    assert_allclose(detector.compute_scores(paths), detector.compute_scores(resized.read("test")), atol=1e-4)
    with pytest.raises(InputError, match="another encoder"):
        detector.predict("run.h5")

    torch.nn.init.normal_(next(parameter for parameter in model.parameters() if parameter.ndim == 4))
    model.save_pretrained(f"models/{name}")
    with pytest.raises(InputError, match="has changed since"):
        detector.predict(paths)
    with pytest.raises(InputError, match="has changed since"):
        detector.predict(extract(f"models/{name}", "photos", "new.h5", known="all", image_size=24))


@pytest.mark.parametrize("name", ["dinov2", "vit", "resnet"])
def test_image_size_scales_the_model_s_own_processor(name):
    save_model(name)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8))
    expected = load_transformers_model(f"models/{name}", None).preprocess(image)
    assert torch.equal(
        load_transformers_model(f"models/{name}", expected.shape[-1]).preprocess(image), expected
    )


def test_a_processor_that_keeps_the_aspect_ratio_gives_squares():
    save_model("dinov2")
    Path("models/dinov2").rename("model")
    transformers.BitImageProcessor(size={"shortest_edge": 16}, do_center_crop=False).save_pretrained("model")
    assert load_pretrained("model").preprocess(Image.new("RGB", (30, 20))).shape == (3, 16, 16)


def test_remote_code_is_never_run(photos):
    save_model("dinov2")
    Path("models/dinov2/custom.py").write_text("open('was-run', 'w')")
    Path("models/dinov2/config.json").write_text(
        '{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}'
    )
    with pytest.raises(InputError, match="requires trust_remote_code"):
        extract("models/dinov2", "photos", "run.h5")
    assert not Path("was-run").exists()


@pytest.mark.parametrize(
    ("create_model", "block_count"),
    [
        (torchvision.models.resnet18, 8),
        (torchvision.models.vit_b_32, 12),
        (lambda: timm.create_model("convnext_atto"), 12),
        (lambda: timm.create_model("vit_tiny_patch16_224"), 12),
    ],
)
def test_all_is_every_block(create_model, block_count):
    with torch.device("meta"):
        assert len(resolve_layers(create_model(), "all")) == block_count


def test_run_and_its_extension_have_the_layers(photos):
    store = open_store(train("digits", "run.h5", epochs=1, layers="all"))
    assert len(store.layers) == 5
    assert_allclose(store.read("val", f"layers/{store.layers[-1]}"), store.read("val"), atol=1e-6)
    assert open_store(extract("run.h5", "photos", "more.h5")).layers == store.layers
    with pytest.raises(InputError, match=r"--layers must be all or .* such as encoder\.2"):
        train("digits", "other.h5", epochs=10_000, layers="block1")


def test_layers_of_a_module():
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 6), torch.nn.ReLU(), torch.nn.Linear(6, 3), torch.nn.ReLU()
    )
    inputs = torch.randn(30, 4)
    loaders = {split: [(inputs, torch.arange(30) % 2)] for split in ("train", "test")}
    store = open_store(extract(model, loaders, "run.h5", layer="output", layers=["0"]))
    assert_allclose(store.read("test", "layers/0"), model[0](inputs).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "expected_shape"),
    [({"size": {"height": 32, "width": 16}}, (32, 16)), ({"do_resize": False}, (40, 56))],
)
def test_a_processor_s_own_shape_is_kept(options, expected_shape):
    save_model("resnet")
    transformers.ViTImageProcessor(**options).save_pretrained("models/resnet")
    model, image = load_transformers_model("models/resnet", None), Image.new("RGB", (56, 40))
    assert model.preprocess(image).shape[1:] == model.preprocess_whole(image).shape[1:] == expected_shape


def test_a_model_in_the_home_directory_is_recorded_without_the_user_name(photos, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("models").resolve()))
    save_model("vit")
    Path("work").mkdir()
    monkeypatch.chdir("work")
    store = open_store(extract("../models/vit", "../photos", "run.h5", known="a,b"))
    assert store.provenance["pretrained"] == "~/vit"
    assert len(fit_detector(store, "centre", keep=0.5).compute_scores(Path("../photos/a"))) == 8
