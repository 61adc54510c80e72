"""`oracle extract` with timm and torchvision models."""

from pathlib import Path

import pytest
import timm
import torch
import torchvision
from extraction_support import COLORS, write_rectangular_images
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from openset_oracle.featurestore import InputError, open_store
from openset_oracle.scoring import score
from openset_oracle.training import extract

RESNET = "resnet18.a1_in1k"

pytestmark = pytest.mark.usefixtures("in_empty_directory")


@pytest.fixture(scope="module")
def resnet():
    try:
        return timm.create_model(RESNET, pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"timm/{RESNET} could not be downloaded: {error}")


def load_test_inputs(store, root, preprocess):
    return torch.stack(
        [preprocess(Image.open(Path(root, image_id))) for image_id in store.splits["test"].ids]
    )


@torch.no_grad()
def test_timm_model_uses_its_own_preprocessing(resnet, oracle):
    write_rectangular_images("photos")
    Path("photos/red/notes.txt").write_text("not an image")
    status, _, errors = oracle("extract", f"timm/{RESNET}", "photos", "--known", "red,blue", "-o", "run.h5")
    assert status == 0, errors
    assert "red/notes.txt" in errors
    store = open_store("run.h5")
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(resnet))
    feature_maps = resnet.forward_features(load_test_inputs(store, "photos", preprocess))
    assert_allclose(store.read("test"), resnet.forward_head(feature_maps, pre_logits=True), atol=1e-4)
    analysis = score("run.h5", "max-logit").analyses[0]
    assert (analysis.known, analysis.accuracy) == (["blue", "red"], 1)
    assert any("pretrain" in note for note in analysis.notes)


def test_imagenet_classes_use_the_pretrained_head(resnet):
    write_rectangular_images("photos", {"n01443537": COLORS["red"], "n01484850": COLORS["blue"]})
    write_rectangular_images("textures", {"": COLORS["green"]}, 4)
    store = open_store(extract(f"timm/{RESNET}", "photos", "run.h5", unknown="textures"))
    assert_array_equal(store.head.weight, resnet.fc.weight[1:3].detach())
    assert store.classes == ("n01443537", "n01484850", "textures")
    assert [(split.labels == 2).sum() for split in store.splits.values()] == [0, 2, 2]
    with pytest.raises(InputError, match="was trained on n01484850"):
        extract(f"timm/{RESNET}", "photos", "other.h5", known="n01443537")


@torch.no_grad()
def test_torchvision_latents_are_the_input_of_the_classifier(monkeypatch, tmp_path):
    weights, model = torchvision.models.ResNet18_Weights.DEFAULT, torchvision.models.resnet18().eval()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(model.state_dict(), Path("hub/checkpoints", Path(weights.url).name))
    write_rectangular_images("photos")
    store = open_store(extract("torchvision/resnet18", "photos", "run.h5", known="red,blue"))
    model.fc = torch.nn.Identity()
    expected = model(load_test_inputs(store, "photos", weights.transforms()))
    assert_allclose(store.read("test"), expected, atol=1e-4)


def test_error_names_a_corrupt_image(resnet):
    path = Path(write_rectangular_images("photos"), "red", "3.png")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match=r"red/3\.png cannot be read"):
        extract(f"timm/{RESNET}", "photos", "run.h5")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm/resnet18.a1_in1", "Did you mean timm/resnet18.a1_in1k"),
        ("resnet18", "torchvision/"),
        ("torchvision/resnet18.v9", "IMAGENET1K_V1"),
    ],
)
def test_invalid_model_name_gets_a_suggestion(name, message):
    with pytest.raises(InputError, match=message):
        extract(name, "digits", "run.h5")
