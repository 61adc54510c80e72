"""The training step: its batches, CUDA graphs and compilation."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.utils._python_dispatch import TorchDispatchMode
from training_support import create_model, requires_cuda, train_on_digits

from openset_oracle.common.errors import InputError
from openset_oracle.training.batches import BatchLoader
from openset_oracle.training.config import Recipe, make_recipe
from openset_oracle.training.devices import disable_tf32
from openset_oracle.training.objectives import OBJECTIVES, compute_softmax_loss
from openset_oracle.training.optimizer import Optimizer
from openset_oracle.training.stepping import TrainStep

# These read a value on the host, return a shape that depends on values, or copy from the host.
UNCAPTURABLE_OPERATIONS = {
    *("_local_scalar_dense", "is_nonzero", "equal"),
    *("nonzero", "masked_select", "masked_index", "_unique2", "bincount", "repeat_interleave"),
    "lift_fresh",
}


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        has_mask = name == "index" and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        self.names.add("masked_index" if has_mask else name)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_step_has_no_operation_that_a_cuda_graph_forbids(name, precision):
    objective = OBJECTIVES[name]
    settings = {"precision": precision, "randaugment": 1, "mixup": int("mixup" in objective.setting_keys)}
    recipe = make_recipe("strong", name, "cifar10", settings)
    model = create_model(
        "alexnet" if name == "compact" else "resnet18",
        width=0.06,
        image_size=8,
        class_count=2 if objective.has_head else 0,
        embedding_width=4 if objective.has_embedding else 0,
        has_decoder=objective.has_decoder,
        has_projection=objective.has_projection,
        outlier_class_count=2 if objective.has_outlier_head else 0,
        latent_temperature=0.1 if objective.normalizes_head_input else 0,
        has_rotation_head=objective.has_rotation_head,
        prototype_width=4 if objective.has_prototypes else 0,
    )
    compute_loss = objective.compute_finetune_loss or objective.compute_loss
    run_step = TrainStep(model, recipe).create_step_function(compute_loss)
    batch = torch.randint(0, 256, (6, 8, 8, 3), dtype=torch.uint8), torch.arange(6) % 2
    run_step(*batch)
    with OperationRecorder() as recorder:
        run_step(*batch)
    assert recorder.names & {"_fused_sgd_", "_fused_adamw_"}
    assert not recorder.names & UNCAPTURABLE_OPERATIONS


@pytest.mark.parametrize("is_cached", [False, True])
def test_streamed_and_cached_batches_have_the_selected_rows(is_cached, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (3000, 2, 2, 1), "u1")
    rows, order = np.arange(1, 3000, 2), np.random.default_rng(1).permutation(1500)
    monkeypatch.setattr("openset_oracle.training.batches._fits_on_device", lambda *_: is_cached)
    loader = BatchLoader(pixels, rows, rows % 7, torch.device("cpu"))
    pixel_batches, target_batches = zip(*loader.iter_batches(order, 64), strict=True)
    assert (torch.cat(pixel_batches).numpy() == pixels[rows[order]]).all()
    assert (torch.cat(target_batches).numpy() == rows[order] % 7).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("settings", [{"shift": 0.25}, {"randaugment": 1}, {"mixup": 1, "optimizer": "adam"}])
def test_each_step_reads_the_learning_rate_and_draws_new_random_numbers(device, settings):
    recipe = Recipe(shift=0, cutout=0).override(settings)
    train_step = TrainStep(create_model("small", 0.25, 8).to(device), recipe)
    run_step = train_step.create_step_function(compute_softmax_loss)
    batch = torch.randint(0, 256, (16, 8, 8, 3), device=device).byte(), torch.arange(16, device=device) % 10
    weight_sums, losses = [], []
    for learning_rate in [0.01] * 5 + [0, 0, 0.01]:
        train_step.optimizer.set_learning_rate(learning_rate)
        train_step.loss_sum.zero_()
        run_step(*batch)
        weight_sums.append(train_step.model.head.weight.abs().sum().item())
        losses.append(train_step.loss_sum.item())
    assert weight_sums[4] == weight_sums[5] == weight_sums[6] != weight_sums[7]
    assert losses[5] != losses[6]


@pytest.mark.parametrize(
    ("settings", "create_reference"),
    [
        ({}, partial(torch.optim.SGD, momentum=0.9, nesterov=True)),
        ({"momentum": 0}, torch.optim.SGD),
        ({"optimizer": "adam", "momentum": 0.8}, partial(torch.optim.AdamW, betas=(0.8, 0.999))),
    ],
)
def test_optimizer_matches_that_of_torch(settings, create_reference):
    model = create_model("small", 0.05).to(memory_format=torch.channels_last)
    reference_model = copy.deepcopy(model)
    optimizer = Optimizer(model, Recipe(weight_decay=0.1, **settings))
    reference = create_reference(reference_model.parameters(), lr=0.01, weight_decay=0.1)
    optimizer.set_learning_rate(0.01)
    for _ in range(3):
        for parameter, reference_parameter in zip(
            model.parameters(), reference_model.parameters(), strict=True
        ):
            parameter.grad = torch.randn_like(parameter)
            reference_parameter.grad = parameter.grad.clone()
        optimizer.apply_gradients()
        reference.step()
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())


def test_full_precision_block_keeps_the_tf32_flags_readable_and_restores_them():
    cudnn = torch.backends.cudnn
    with disable_tf32():
        assert (cudnn.allow_tf32, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == (
            False,
            "ieee",
            "ieee",
        )
    assert (cudnn.allow_tf32, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == (True, "tf32", "tf32")


def test_moving_average_gives_the_initial_parameters_no_weight():
    train_step = TrainStep(create_model("small", 0.01), Recipe(ema=0.5))
    for step_count, value in enumerate([1, 2, 4], 1):
        torch.nn.init.constant_(train_step.model.head.bias, value)
        train_step.update_average(step_count)
    assert_allclose(train_step.averaged_parameters["head.bias"], (1 / 4 + 2 / 2 + 4) / (1 / 4 + 1 / 2 + 1))


@requires_cuda
def test_cuda_graph_replays_randaugment_and_mixup(tmp_path):
    losses = {}
    for cuda_graph in (True, False):
        settings = {"cuda_graph": cuda_graph, "randaugment": 2, "mixup": 1, "ema": 0.9}
        store = train_on_digits(tmp_path / f"{cuda_graph}.h5", 3, "cuda", settings)
        losses[cuda_graph] = store.provenance["curve"]["loss"]
    assert_allclose(losses[True], losses[False], rtol=0.2)


@requires_cuda
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_cuda_graph_matches_eager_steps(objective, tmp_path):
    outliers = "digits:7,8" if OBJECTIVES[objective].uses_outliers else None
    losses = {}
    for cuda_graph in (True, False):
        path, settings = tmp_path / f"{cuda_graph}.h5", {"cuda_graph": cuda_graph, "shift": 0}
        store = train_on_digits(path, 3, "cuda", settings, objective=objective, outliers=outliers)
        losses[cuda_graph] = store.provenance["curve"]["loss"]
    assert_allclose(losses[True], losses[False], rtol=0.2, atol=0.02)


def test_compilation_is_opt_in_and_its_failure_names_the_setting(tmp_path, monkeypatch):
    def compile_graph(graph, example_inputs):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr("torch.compile", partial(torch.compile, backend=compile_graph))
    train_on_digits(tmp_path / "default.h5", 1)
    with pytest.raises(InputError, match=r"torch\.compile failed .* Use --set compile=false"):
        train_on_digits(tmp_path / "compiled.h5", 1, settings={"compile": True})


@requires_cuda
def test_compiled_run_matches_uncompiled_run(tmp_path):
    losses = {}
    for is_compiled in (True, False):
        path, settings = tmp_path / f"{is_compiled}.h5", {"compile": is_compiled}
        store = train_on_digits(path, 3, "cuda", settings, objective="bce-finetuned")
        losses[is_compiled] = store.provenance["curve"]["loss"]
    assert_allclose(losses[True], losses[False], rtol=0.2, atol=0.02)
