"""A store's logits are the model's own, whatever the form of its classifier."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
from extraction_support import COLORS, write_rectangular_images
from image_files import write_pixels
from numpy.testing import assert_allclose
from PIL import Image
from timm.models.volo import VOLO
from torch import nn
from torchvision.ops import Permute

from openset_oracle.featurestore import InputError, open_store
from openset_oracle.training import encode_images, extract

pytestmark = pytest.mark.usefixtures("in_empty_directory")

IMAGENET_IDS = ["n01440764", "n01443537", "n01484850"]
create_model = partial(timm.create_model, pretrained=False)
# A small model for each name, and whether its logits are linear in its latents.
TIMM_MODELS = {
    "resnetv2_50x1_bit": (partial(create_model, "resnetv2_50x1_bit", channels=(256,) * 4), True),
    "levit_128s": (partial(create_model, "levit_128s", img_size=32, depth=(1, 1, 1)), True),
    "deit_tiny_distilled_patch16_224": (
        partial(create_model, "deit_tiny_distilled_patch16_224", img_size=32, depth=1),
        False,
    ),
    "volo_d1_224": (
        partial(VOLO, (1,) * 4, img_size=32, embed_dims=(8, 16, 16, 16), num_heads=(2,) * 4),
        False,
    ),
}


def get_logits(store):
    if store.head is None:
        return store.read("test", "logits")
    return store.read("test") @ store.head.weight.T + store.head.bias


def install_timm_model(name, monkeypatch):
    torch.manual_seed(0)
    model = TIMM_MODELS[name][0]().eval()
    model.pretrained_cfg = {"input_size": (3, 32, 32), "crop_pct": 0.875}
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)
    return model


def extract_module(model, inputs, **options):
    batches = [(inputs, torch.arange(len(inputs)) % 2)]
    loaders = {"train": batches, "test": [(inputs + 1, batches[0][1])]}
    return open_store(extract(model, loaders, "run.h5", unknown={"far": [inputs * 3]}, **options))


@pytest.mark.parametrize("name", TIMM_MODELS)
@torch.no_grad()
def test_timm_logits_are_the_models_own_and_its_classes_are_not_unknown(name, monkeypatch):
    model = install_timm_model(name, monkeypatch)
    write_rectangular_images("known", dict(zip(IMAGENET_IDS[:2], COLORS.values(), strict=False)))
    write_rectangular_images("leaked", {IMAGENET_IDS[2]: COLORS["red"]})
    write_rectangular_images("textures", {"": COLORS["red"]}, 2)
    for options in ({"known": IMAGENET_IDS[:1], "unknown": "textures"}, {"unknown": "leaked"}):
        with pytest.raises(InputError, match="was trained on n014"):
            extract(f"timm/{name}", "known", "run.h5", **options)
    store = open_store(extract(f"timm/{name}", "known", "run.h5", unknown="textures"))
    assert (store.head is not None) == TIMM_MODELS[name][1]
    path = f"known/{store.splits['test'].ids[0]}"
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(preprocess(Image.open(path))[None])[0, :2]
    assert_allclose(get_logits(store)[0], expected, atol=1e-2 * float(expected.abs().max()))
    arrays = encode_images("run.h5", path)
    assert arrays.keys() - {"ids", "oracle_encoder"} == store.splits["test"].arrays.keys()
    for array_name in store.splits["test"].arrays:
        assert_allclose(arrays[array_name][0], store.read("test", array_name)[0], atol=1e-3)


def test_pretrained_model_keeps_the_white_level_and_the_edges_of_elongated_images(monkeypatch):
    install_timm_model("resnetv2_50x1_bit", monkeypatch)
    generator = np.random.default_rng(0)
    for index in range(15):
        write_pixels(f"x/{'abc'[index % 3]}/{index}.png", generator.integers(0, 4096, (16, 48), "u2"))
    dark = generator.integers(0, 512, (16, 48), "u2")
    write_pixels("dark/1.png", dark)
    write_pixels("reference.png", np.rint(dark * (255 / 4095)).astype("u1"))
    dark[:, :2] = 4095
    write_pixels("defect.png", dark)
    store = open_store(extract("timm/resnetv2_50x1_bit", "x", "run.h5", unknown="dark"))
    expected, defect = encode_images("run.h5", ["reference.png", "defect.png"])["latents"]
    assert_allclose(store.read("test")[-1], expected, atol=1e-3)
    assert_allclose(encode_images("run.h5", "dark")["latents"][0], expected, atol=1e-3)
    assert np.abs(defect - expected).max() > 1e-2


class CosineClassifier(nn.Linear):
    def forward(self, inputs):
        return super().forward(nn.functional.normalize(inputs))


class ScaledClassifier(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs) / 4


@pytest.mark.parametrize(
    ("create_module", "shape", "has_head"),
    [
        (lambda: CosineClassifier(5, 2), (5,), False),
        (lambda: ScaledClassifier(nn.Linear(5, 2)), (5,), True),
        (lambda: TIMM_MODELS["volo_d1_224"][0](num_classes=2), (3, 32, 32), False),
    ],
)
@torch.no_grad()
def test_module_logits_are_its_own(create_module, shape, has_head):
    torch.manual_seed(0)
    model, inputs = create_module().eval(), torch.randn(4, *shape)
    store = extract_module(model, inputs)
    assert (store.head is not None) == has_head
    assert_allclose(get_logits(store), model(torch.cat([inputs + 1, inputs * 3])), atol=1e-5)


@pytest.mark.parametrize("layer", ["0", "1", "2", "3"])
@torch.no_grad()
def test_feature_map_is_averaged_over_its_spatial_axes(layer):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 6, 1), Permute([0, 2, 3, 1]), nn.LayerNorm(6), Permute([0, 3, 1, 2]))
    inputs = torch.randn(4, 3, 4, 5)
    expected = model[: int(layer) + 1](inputs + 1).mean((1, 2) if layer in "12" else (2, 3))
    assert_allclose(extract_module(model, inputs, layer=layer).read("test")[:4], expected, atol=1e-5)


class PooledTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.pooler = nn.Sequential(nn.Linear(5, 5), nn.Tanh())

    def forward(self, tokens):
        return {"last_hidden_state": tokens, "pooler_output": self.pooler(tokens[:, 0])}


def test_dense_pooler_is_bypassed():
    inputs = torch.randn(4, 3, 5, generator=torch.Generator().manual_seed(0))
    assert_allclose(extract_module(PooledTransformer(), inputs).read("test")[:4], inputs[:, 0] + 1)
