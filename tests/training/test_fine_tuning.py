"""Runs that start from a pretrained timm model."""

import shlex

import pytest
import timm
import torch
from extraction_support import write_rectangular_images
from numpy.testing import assert_allclose
from PIL import Image
from training_support import assert_same_features, create_model, train_on_digits

from openset_oracle.featurestore import InputError, open_store
from openset_oracle.scoring import score
from openset_oracle.training import encode_images, load_model, train
from openset_oracle.training.config import make_recipe
from openset_oracle.training.objectives import OBJECTIVES
from openset_oracle.training.optimizer import Optimizer

# One of timm's tiny test models. Its input is 160 pixels, with a mean and a standard deviation of 0.5.
NAME = "test_resnet.r160_in1k"
NETWORK = f"timm/{NAME}"

pytestmark = pytest.mark.usefixtures("in_empty_directory")


@pytest.fixture(autouse=True)
def pretrained(monkeypatch):
    """Return a model whose weights take the role of the download."""
    torch.manual_seed(1)
    source = timm.create_model(NAME, num_classes=0, zero_init_last=False).eval()
    monkeypatch.setattr(
        "timm.models._builder.load_pretrained", lambda model, **_: model.load_state_dict(source.state_dict())
    )
    return source


@torch.no_grad()
def test_untrained_run_has_the_pretrained_latents_at_the_pretrained_size(pretrained):
    write_rectangular_images("photos")
    store = open_store(train("photos", "run.h5", known="red,blue", epochs=0, settings={"network": NETWORK}))
    paths = [f"photos/{name}" for name in store.splits["test"].ids]
    whole_image = {"crop_pct": 1.0, "crop_mode": "squash", "interpolation": "bicubic"}
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(pretrained) | whole_image)
    expected = pretrained(torch.stack([preprocess(Image.open(path)) for path in paths]))
    assert_allclose(store.read("test"), expected, atol=1e-4)
    assert_allclose(encode_images("run.h5", paths[0])["latents"], expected[:1], atol=1e-4)
    assert "unchecked-pretraining" in [
        note.code for note in score(store, "max-logit").analyses[0].diagnostics
    ]


@pytest.mark.parametrize("objective", [name for name in OBJECTIVES if not OBJECTIVES[name].has_decoder])
def test_first_adam_step_moves_pretrained_weights_by_a_tenth_of_the_rate(objective, pretrained, monkeypatch):
    write_rectangular_images("photos")
    write_rectangular_images("outliers", {"gray": (90, 90, 90), "yellow": (200, 200, 0)})
    settings = {"network": NETWORK} | ({"finetune": 0} if objective == "bce-finetuned" else {})
    outliers = "outliers" if OBJECTIVES[objective].uses_outliers else None
    options = {"objective": objective, "outliers": outliers, "settings": settings, "image_size": 16}
    train("photos", "run.h5", known="red,blue", epochs=1, device="cpu", **options)
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)  # The weights file is self-contained.
    change = load_model("run.safetensors").encoder[0].backbone.conv1[0].weight - pretrained.conv1[0].weight
    assert change.abs().max().item() == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize("has_batch_norm", [False, True])
def test_transformer_takes_another_image_size_and_a_lower_rate(has_batch_norm):
    network = "timm/test_vit.r160_in1k"
    model = create_model(network, 1, pretrained_input_size=32)
    backbone = model.encoder[0].backbone
    if has_batch_norm:
        backbone.patch_embed.proj = torch.nn.Sequential(torch.nn.BatchNorm2d(3), backbone.patch_embed.proj)
    optimizer = Optimizer(model, make_recipe("quick", "softmax", "", {"network": network}))
    optimizer.set_learning_rate(0.01)
    model(torch.rand(2, 3, 8, 8)).logits[:, 0].sum().backward()
    parameters = [model.head.bias, backbone.norm.bias]
    initial_values = [parameter.detach().clone() for parameter in parameters]
    optimizer.apply_gradients()
    changes = [(new - old).abs().max().item() for new, old in zip(parameters, initial_values, strict=True)]
    assert changes == pytest.approx([0.01, 5e-5], rel=0.01)


def test_recorded_command_reproduces_an_oracle_representation_of_enlarged_grayscale_images(oracle):
    settings = {"network": NETWORK, "width": 1, "batch_size": 128}
    store = train_on_digits("first.h5", 1, settings=settings, all_classes=True, image_size=16)
    assert store.provenance["image_shape"] == [8, 8, 1]
    assert oracle(*shlex.split(store.provenance["command"])[1:], "--device", "cpu")[0] == 0
    assert_same_features(store, open_store("run.h5"))


def test_user_settings_override_those_for_fine_tuning():
    recipe = make_recipe("strong", "softmax", "", {"network": NETWORK, "epochs": 2})
    assert (recipe.optimizer, recipe.epochs, recipe.min_steps, recipe.flip) == ("adam", 2, 0, True)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"network": "timm/resnet18.a1_in1"}, {}, "Did you mean timm/resnet18.a1_in1k"),
        ({"network": NETWORK, "width": 0.5}, {}, "requires width=1; got 0.5"),
        ({"network": NETWORK}, {"objective": "hybrid"}, "requires a decoder"),
    ],
)
def test_invalid_fine_tuning_is_rejected(settings, options, message):
    with pytest.raises(InputError, match=message):
        train("digits", "run.h5", settings=settings, **options)
