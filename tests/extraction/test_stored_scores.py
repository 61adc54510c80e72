"""`--scores` of `train` and `extract`, through to `score` and `predict`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from extraction_support import write_rectangular_images
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pytorch_ood.detector import ODIN
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms

from openset_oracle.common.errors import InputError
from openset_oracle.extraction import named_model
from openset_oracle.extraction.module_encoder import MODEL_OUTPUT
from openset_oracle.extraction.pretrained import PretrainedModel
from openset_oracle.featurestore import export, import_features, open_store
from openset_oracle.featurestore.schema import NETWORK_SCORE_ARRAYS
from openset_oracle.scoring import fit_detector, load_detector, score
from openset_oracle.training import extract, train

pytestmark = pytest.mark.usefixtures("in_empty_directory")

SCORES = "odin,gram:orders=2,mc-dropout:samples=3"
TRAINING = {
    "known": "red,blue",
    "image_size": 8,
    "device": "cpu",
    "settings": {"network": "vaze", "width": 0.1, "epochs": 2, "precision": "float32"},
}


@pytest.fixture
def photos():
    write_rectangular_images("textures", {"grey": (90, 90, 90)}, 6)
    return write_rectangular_images("photos", count=16)


def assert_same_scores(actual_path, expected_path):
    for split in ("val", "test"):
        for name in NETWORK_SCORE_ARRAYS.values():
            assert_array_equal(*(open_store(path).read(split, name) for path in (actual_path, expected_path)))


def test_scores_are_the_same_from_train_extract_and_predict(photos, oracle):
    train(photos, "run.h5", unknown="textures", scores=SCORES, **TRAINING)
    train(photos, "plain.h5", **TRAINING)
    store = open_store("run.h5")
    assert store.provenance["weights"] == open_store("plain.h5").provenance["weights"]
    assert "--scores odin:temperature=1000" in store.provenance["command"]

    assert (
        oracle("extract", "plain.h5", photos, "--scores", SCORES, "--device", "cpu", "-o", "scored.h5")[0]
        == 0
    )
    assert_same_scores(extract("scored.h5", "textures", "extended.h5", device="cpu"), "run.h5")
    assert (
        "must be the data set of plain.h5"
        in oracle("extract", "plain.h5", "textures", "--scores", "odin", "-o", "other.h5")[2]
    )
    status, _, errors = oracle("score", "plain.h5", "-d", "odin")
    assert status != 0
    assert "--scores NAME" in " ".join(errors.split())

    extract("plain.h5", photos, "cold.h5", scores="odin:temperature=1", device="cpu")
    with pytest.raises(
        InputError, match=r"temperature=1\. Compute them with --scores odin:.*temperature=1000"
    ):
        fit_detector("run.h5", "odin", keep=0.5).predict("cold.h5")

    results = score("run.h5", bootstrap=0).results
    assert [result.detector for result in results[:3]] == list(NETWORK_SCORE_ARRAYS)
    image_id = store.splits["test"].ids[0]
    for result in results[:3]:
        fit_detector("run.h5", result.detector, keep=0.5).save("detector.h5", force=True)
        prediction = load_detector("detector.h5").predict(Path(photos, image_id))
        assert_allclose(prediction.scores, result.scores[:1], rtol=1e-3, atol=1e-6)

    imported = import_features(export("run.h5", "run.npz"))
    assert_array_equal(imported.read("test", "gram_score"), store.read("test", "gram_score"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scores": "mc-dropout"}, "network small with objective softmax has none"),
        ({"scores": "odin", "objective": "autoencoder"}, "at least 2 logits"),
    ],
)
def test_unsupported_network_is_rejected_before_training(options, message):
    notes = []
    with pytest.raises(InputError, match=message):
        train("digits", "run.h5", note=notes.append, device="cpu", **options)
    assert not any("Training" in str(note) for note in notes)


def create_backbone():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(216, 5), nn.Tanh()
    )


def test_pretrained_model_is_scored_with_its_fitted_head_in_pixel_units(photos, monkeypatch):
    backbone, std = create_backbone().eval(), [0.2, 0.3, 0.4]
    steps = [transforms.Resize((8, 8)), transforms.ToTensor(), transforms.Normalize([0.5] * 3, std)]
    preprocess = transforms.Compose(steps)
    model = PretrainedModel(backbone, MODEL_OUTPUT, preprocess, preprocess, None, [], "")
    monkeypatch.setattr(named_model, "load_pretrained", lambda *_: model)
    scores = "odin:epsilon=0.05,temperature=10,gram,mc-dropout:samples=2"
    options = {"known": "red,blue", "unknown": "textures", "scores": scores, "device": "cpu"}
    store = open_store(extract("timm/model", photos, "run.h5", **options))

    head = nn.Linear(5, 2)
    head.load_state_dict({name: torch.tensor(values) for name, values in store.head._asdict().items()})
    paths = [
        Path(row) if row.startswith("textures") else Path(photos, row) for row in store.splits["test"].ids
    ]
    inputs = torch.stack([preprocess(Image.open(path)) for path in paths])
    expected = ODIN(nn.Sequential(backbone, head), eps=0.05, temperature=10, norm_std=std).predict(inputs)
    assert_allclose(-1 / (1 + np.exp(store.read("test", "odin_score"))), expected, atol=1e-4)
    assert_same_scores(extract("timm/model", photos, "again.h5", **options), "run.h5")
    with pytest.raises(InputError, match="odin scores new images only with"):
        fit_detector("run.h5", "odin", keep=0.5).predict(paths[0])
    # These scores are from a head that was fitted on green too, so they are invalid if green is unknown.
    extract("timm/model", photos, "all.h5", **options | {"known": "all", "scores": "odin"})
    with pytest.raises(InputError, match="scores are not stored"):
        score("all.h5", "odin", known="red,blue")


def test_module_is_scored_with_its_own_logits():
    model = create_backbone().append(nn.Linear(5, 2))
    inputs, labels = torch.randn(90, 3, 8, 8), torch.arange(90) % 3
    loaders = {
        "train": DataLoader(TensorDataset(inputs[:30], labels[:30] % 2), 8, shuffle=True),
        "val": DataLoader(TensorDataset(inputs[30:60], labels[30:60]), 8),
        "test": DataLoader(TensorDataset(inputs[60:], labels[60:]), 8),
    }
    store = open_store(extract(model, loaders, "run.h5", scores=SCORES))
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    expected = ODIN(model.eval()).predict(inputs[60:])
    assert_allclose(-1 / (1 + np.exp(store.read("test", "odin_score"))), expected, atol=2e-7)

    # Neither test rows nor unknown val rows affect Gram's bounds and normalizers.
    inputs[30:][labels[30:] == 2] *= 5
    changed_store = open_store(extract(model, loaders, "changed.h5", scores="gram:orders=2"))
    is_known = labels[60:].numpy() < 2
    original, changed = store.read("test", "gram_score"), changed_store.read("test", "gram_score")
    assert_allclose(changed[is_known], original[is_known], rtol=1e-3)
    assert changed[~is_known].min() > changed[is_known].max()

    with pytest.raises(InputError, match="gram requires images="):
        extract(model, loaders["test"], "other.h5", scores="gram")
