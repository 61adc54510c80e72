"""Complete runs: their accuracy and the content of their stores."""

import getpass
import json
import shlex

import numpy as np
import pytest
import torch
from helpers import requires_fashion_mnist
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.datasets import load_digits
from training_support import assert_same_features, train_on_digits

from openset_oracle.featurestore import InputError, open_store
from openset_oracle.scoring import score
from openset_oracle.training import load_model, train
from openset_oracle.training.objectives import OBJECTIVES


@pytest.mark.parametrize(
    "objective", [name for name, objective in OBJECTIVES.items() if not objective.uses_outliers]
)
def test_objective_converges_and_store_matches_weights(objective, tmp_path):
    settings = {"learning_rate": 0.01} if objective in ("triplet", "autoencoder", "logitnorm") else {}
    options = {"epochs": 6, "settings": settings, "objective": objective}
    store = train_on_digits(tmp_path / "run.h5", **options)
    oracle_store = None
    if objective not in ("logitnorm", "t2fnorm", "rotation", "prototype"):  # Omitted for speed.
        oracle_store = train_on_digits(tmp_path / "all.h5", all_classes=True, **options)
    analysis = score(store, ["iforest", "oracle-binary:trees=50"], oracle_rep=oracle_store).analyses[0]
    assert analysis.results[-1].auroc > 0.95
    assert store.provenance["curve"]["loss"][-1] < 0.6 * store.provenance["curve"]["loss"][0]
    assert store.one_vs_rest == objective.startswith("bce")

    # Every row is stored, in order, and the saved weights reproduce the features.
    images = torch.tensor(np.rint(load_digits().images * 255 / 16) / 255, dtype=torch.float32)[:, None]
    ids = store.splits["test"].ids
    with torch.no_grad():
        outputs = load_model(tmp_path / "run.safetensors")(images[ids])
    assert_array_equal(store.splits["test"].labels, load_digits().target[ids])
    assert_allclose(store.read("test"), outputs.latents, atol=1e-4)
    if objective == "autoencoder":
        assert store.logit_count == 0
        assert store.read("test", "reconstruction_error").mean() < 0.8 * images.var(dim=0).mean()
    else:
        assert analysis.accuracy > 0.95
        assert_allclose(store.read("test", "logits"), outputs.logits, atol=1e-3)
        assert_allclose(store.read("test") @ store.head.weight.T + store.head.bias, outputs.logits, atol=1e-3)
    if OBJECTIVES[objective].has_decoder:
        expected_errors = (outputs.reconstructions - images[ids]).square().mean(dim=(1, 2, 3))
        assert_allclose(store.read("test", "reconstruction_error"), expected_errors, rtol=1e-4)
        assert_allclose(
            store.read("test", "reconstructions")[..., 0], 255 * outputs.reconstructions[:, 0], atol=0.51
        )
    if objective == "rotation":
        with torch.no_grad():
            model = load_model(tmp_path / "run.safetensors")
            errors = [
                -model(images[ids].rot90(turn, (2, 3))).rotation_logits.log_softmax(1)[:, turn]
                for turn in range(4)
            ]
        assert_allclose(store.read("test", "rotation_error"), sum(errors) / 4, atol=1e-4)
        divergences = -outputs.logits.log_softmax(1).mean(1) - np.log(6)
        assert_allclose(score(store, "rotation").results[0].scores, sum(errors) / 4 - divergences, atol=1e-3)
    if objective == "triplet":
        assert_allclose(np.linalg.norm(store.read("test"), axis=1), 1, rtol=1e-5)
        assert_allclose(store.select_layer("triplet-1").read("test"), outputs.hidden, atol=1e-4)
        assert score(store, "max-softmax", layer="triplet-1").analyses[0].accuracy > 0.95


def test_vaze_recipe_trains_a_head_without_a_bias(tmp_path):
    store = train_on_digits(tmp_path / "run.h5", 1, settings={"width": 0.1}, recipe="vaze")
    assert load_model(tmp_path / "run.safetensors").head.bias is None
    assert_allclose(store.read("test") @ store.head.weight.T, store.read("test", "logits"), atol=1e-4)


def test_averaged_weights_are_the_result_and_get_their_own_statistics(tmp_path):
    last, averaged = (
        train_on_digits(tmp_path / f"{ema}.h5", settings={"ema": ema, "width": 0.25}) for ema in (0, 0.99)
    )
    assert last.provenance["curve"] == averaged.provenance["curve"]
    assert np.abs(last.head.weight - averaged.head.weight).max() > 0.01
    assert score(averaged, "max-logit").analyses[0].accuracy > 0.9
    model = load_model(tmp_path / "0.99.safetensors")
    assert model.encoder[1].num_batches_tracked == 4 * 13 + 50


@requires_fashion_mnist
def test_fashion_mnist_run_is_accurate(oracle):
    assert oracle("train", "fashion-mnist", "-o", "run.h5", "--epochs", "1", "--set", "width=0.5")[0] == 0
    _, output, _ = oracle(
        "score", "run.h5", "-d", "max-logit", "-d", "oracle-binary:trees=20", "--format", "json"
    )
    [store] = json.loads(output)["stores"]
    assert (store["known_test_rows"], store["unknown_test_rows"]) == (8400, 5600)
    assert store["accuracy"] > 0.9
    assert store["headroom"]["verdict"] == "detector"


def test_recorded_command_reproduces_the_run_and_has_no_private_path(oracle, tmp_path):
    generator_state = torch.get_rng_state()
    store = train_on_digits(
        tmp_path / "first.h5",
        1,
        settings={"cutout": 0.4},
        known=[7, 3, 5],
        seed=np.int64(4),
        partition_seed=np.int64(2),
    )
    assert (torch.get_rng_state() == generator_state).all()
    assert oracle(*shlex.split(store.provenance["command"])[1:])[0] == 0
    assert_same_features(store, open_store("run.h5"))
    assert store.class_names(store.logit_classes) == ["3", "5", "7"]
    assert not any(text in json.dumps(store.provenance) for text in ("/", getpass.getuser()))


def test_seed_changes_the_weights_and_not_the_rows(tmp_path):
    first_store, second_store = (train_on_digits(tmp_path / f"run0.{seed}", 0, seed=seed) for seed in (0, 1))
    assert_array_equal(first_store.splits["test"].ids, second_store.splits["test"].ids)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    assert (first_store.read("test") != second_store.read("test")).any()


def test_last_batch_may_have_one_image(tmp_path):
    assert len(train_on_digits(tmp_path / "run.h5", 1, settings={"batch_size": 649}).read("train")) == 650


def test_epoch_with_lowest_validation_loss_is_selected(tmp_path, monkeypatch):
    options = {"settings": {"schedule": "constant", "warmup": 0}, "objective": "triplet"}
    two_epoch_store = train_on_digits(tmp_path / "two.h5", 2, **options)
    mock_losses, val_row_counts = iter([3.0, 1.0, 2.0, 1.5]), []

    def compute_mock_loss(train_step, compute_loss, loader):
        val_row_counts.append(len(loader))
        return next(mock_losses)

    monkeypatch.setattr("openset_oracle.training.loop._compute_validation_loss", compute_mock_loss)
    store = train_on_digits(tmp_path / "four.h5", 4, **options)
    first_loss, second_loss = two_epoch_store.provenance["curve"]["val_loss"]
    assert second_loss < first_loss
    assert_array_equal(store.read("test"), two_epoch_store.read("test"))
    assert set(val_row_counts) == {np.isin(store.splits["val"].labels, store.known).sum()}


def test_last_epoch_is_selected_with_too_few_val_rows(tmp_path):
    for index, image in enumerate(load_digits().images[:50]):
        class_directory = tmp_path / str(index % 10)
        class_directory.mkdir(exist_ok=True)
        Image.fromarray((15 * image).astype("u1")).save(class_directory / f"{index}.png")
    notes = []
    store = open_store(train(tmp_path, tmp_path / "run.h5", objective="triplet", epochs=3, note=notes.append))
    assert "last epoch's weights: the val split has 6 rows of 6 trained classes" in notes[-1]
    assert list(store.provenance["curve"]) == ["loss"]
    assert store.splits["test"].ids[0].startswith("0/")


@pytest.mark.parametrize("objective", ["softmax", "triplet"])
def test_non_finite_loss_leaves_no_file(objective, tmp_path, monkeypatch):
    monkeypatch.setattr("openset_oracle.training.checkpoints.Checkpoint.is_due", lambda _: True)
    with pytest.raises(InputError, match="no store was written"):
        train_on_digits(tmp_path / "run.h5", objective=objective, settings={"learning_rate": 1e25})
    assert not list(tmp_path.iterdir())
