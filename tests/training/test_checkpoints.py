"""Interrupted runs, and their resumption."""

import signal
import subprocess
import sys
import time

import pytest
from training_support import assert_same_features, requires_cuda, train_on_digits

from openset_oracle.featurestore import InputError, open_store
from openset_oracle.training.weights import read_tensors


@pytest.fixture
def interrupt_run(tmp_path, monkeypatch):
    """Return a function that starts a run, which saves after each step, and interrupts it."""
    monkeypatch.setattr("openset_oracle.training.loop._REPORT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("openset_oracle.training.checkpoints.Checkpoint.is_due", lambda _: True)

    def run_until(stop_fraction, **options):
        def raise_interrupt(task, fraction, detail):
            if fraction >= stop_fraction:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            train_on_digits(tmp_path / "run.h5", progress=raise_interrupt, **options)
        assert [path.name for path in tmp_path.glob("run*")] == ["run.checkpoint.safetensors"]

    return run_until


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "oe", "outliers": "digits:7,8", "outlier_samples": 70},
        {"objective": "bce-finetuned", "settings": {"distort": 1, "precision": "bfloat16"}},
        {"objective": "triplet"},
        {"objective": "prototype", "settings": {"ema": 0.9, "mixup": 1, "network": "vaze", "width": 0.1}},
        {"objective": "hybrid", "settings": {"network": "resnet18", "width": 0.06}},
    ],
)
def test_resumed_run_equals_uninterrupted_run(interrupt_run, options, tmp_path):
    notes = []
    for stop_fraction in (0.2, 0.51, 0.9):
        interrupt_run(stop_fraction, epochs=2, **options)
    resumed_store = train_on_digits(tmp_path / "run.h5", 2, note=notes.append, **options)
    assert notes[-1].startswith("Resuming")
    assert_same_features(resumed_store, train_on_digits(tmp_path / "uninterrupted.h5", 2, **options))
    assert not list(tmp_path.glob("*checkpoint*"))


def test_checkpoint_has_the_released_keys(interrupt_run, tmp_path):
    interrupt_run(0.9, epochs=2, objective="triplet")
    tensors, header = read_tensors(tmp_path / "run.checkpoint.safetensors")
    assert list(header) == ["identity", "step", "seconds", "curve"]
    assert list(header["curve"]) == ["loss", "val_loss"]
    assert {
        "model/encoder.0.weight",
        "best/embedder.0.weight",
        "run/loss_sum",
        "run/cpu",
        "optimizer encoder.0.weight/exp_avg",
    } <= tensors.keys()


def test_mismatched_or_damaged_checkpoint_is_not_resumed(interrupt_run, tmp_path):
    interrupt_run(0.2)
    store_path = tmp_path / "run.h5"
    for options, changed_key in [
        ({"seed": 1}, "seed"),
        ({"settings": {"shift": 0}}, "shift"),
        ({"partition_seed": 1}, "rows"),
        ({"image_size": 12}, "data"),
    ]:
        with pytest.raises(InputError, match=f"differs in {changed_key}. .*--force"):
            train_on_digits(store_path, **options)
    checkpoint_path = tmp_path / "run.checkpoint.safetensors"
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-999] + bytes(999))
    with pytest.raises(InputError, match="damaged"):
        train_on_digits(store_path)
    assert_same_features(train_on_digits(store_path, 1, force=True), train_on_digits(tmp_path / "new.h5", 1))


def test_killed_command_resumes(oracle, tmp_path):
    arguments = ["train", "digits", "-o", "run.h5", "--epochs", "30"]
    arguments += ["--set", "width=0.25", "--device", "cpu"]
    code = """
from openset_oracle.cli.app import main
from openset_oracle.training import checkpoints
checkpoints._MIN_SAVE_INTERVAL_SECONDS = 0
main()
"""
    with subprocess.Popen([sys.executable, "-c", code, *arguments]) as process:
        while process.poll() is None and not (tmp_path / "run.checkpoint.safetensors").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Resuming" in oracle(*arguments)[2]
    oracle(*arguments, "-o", "uninterrupted.h5")
    assert_same_features(open_store("run.h5"), open_store("uninterrupted.h5"))


@requires_cuda
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_gpu_run_resumes_on_any_device(interrupt_run, device, tmp_path):
    options = {
        "objective": "hybrid",
        "settings": {"network": "resnet18", "width": 0.125, "precision": "bfloat16"},
    }
    interrupt_run(0.5, device="cuda", **options)
    losses = train_on_digits(tmp_path / "run.h5", device=device, **options).provenance["curve"]["loss"]
    assert losses == sorted(losses, reverse=True)
