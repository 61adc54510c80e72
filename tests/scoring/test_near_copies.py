"""Test rows that are copies of other rows are found without ids, and natural repeats pass."""

import numpy as np
import pytest
from helpers import drop_keys, make_dump

from openset_oracle.featurestore import InputError
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring import score
from openset_oracle.scoring.validation.near_copies import find_near_copies


def make_leaky_dump(source_split, copy_count, noise, width):
    generator = np.random.default_rng(0)
    dump = drop_keys(make_dump(rows=400, width=width), "train_ids", "val_ids", "test_ids")
    source_rows = generator.choice(1200, copy_count, replace=False)
    copies = dump[f"{source_split}_latents"][source_rows]
    dump["test_latents"][:copy_count] = copies * (1 + noise * generator.normal(size=copies.shape))
    dump["test_labels"][:copy_count] = dump[f"{source_split}_labels"][source_rows]
    return dump


@pytest.mark.parametrize("width", [8, 100])
@pytest.mark.parametrize(("copy_count", "noise"), [(1200, 1e-6), (1200, 1e-2), (120, 1e-3)])
def test_shuffled_noisy_train_rows_are_rejected(copy_count, noise, width):
    with pytest.raises(InputError, match="of the 2,000 test rows are near copies") as error:
        score(make_leaky_dump("train", copy_count, noise, width), "norm", bootstrap=0)
    # On few columns, some other rows are as near to a train row by chance.
    reported_count = int(str(error.value).split("a leak: ")[1].split()[0].replace(",", ""))
    assert copy_count <= reported_count <= copy_count + 5


def test_noisy_val_rows_are_not_trained_on():
    report = score(make_leaky_dump("val", 500, 1e-4, 20), "oracle-linear", bootstrap=0)
    parameters = {diagnostic.code: diagnostic.parameters for diagnostic in report.analyses[0].diagnostics}
    assert parameters["val-rows-in-test"] == {"row_count": 500}


NATURAL_DATA = {
    "one column": lambda generator, count: generator.normal(size=(count, 1)),
    "two columns": lambda generator, count: generator.normal(size=(count, 2)),
    "one dominant column": lambda generator, count: generator.normal(size=(count, 30)) * [1e5, *[1] * 29],
    "counts": lambda generator, count: generator.poisson(1.0, (count, 6)),
    "binary": lambda generator, count: generator.random((count, 40)) < 0.03,
    "a third equal": lambda generator, count: (
        generator.normal(size=(count, 20)) * (generator.random((count, 1)) > 0.3)
    ),
    "sparse counts and noise": lambda generator, count: (
        100 * (generator.random((count, 20)) < 0.12) + generator.normal(size=(count, 20))
    ),
    "jittered counts": lambda generator, count: (
        generator.poisson(1.0, (count, 6)) + generator.normal(0, 1e-4, (count, 6))
    ),
}


@pytest.mark.parametrize("kind", NATURAL_DATA)
def test_independent_rows_with_natural_repeats_have_no_copies(kind):
    generator = np.random.default_rng(0)
    for reference_count in (5, 20, 100, 500, 3000):
        for row_count in (10, 100, 2000):
            latents, reference = (
                NATURAL_DATA[kind](generator, count).astype("f4") for count in (row_count, reference_count)
            )
            assert not find_near_copies(latents, reference, WorkerPool(1)).any()


@pytest.mark.parametrize(("width", "side"), [(1, 200), (2, 30), (3, 10), (4, 7), (5, 5), (6, 4)])
def test_rows_between_the_points_of_a_grid_are_no_copies(width, side):
    latents = np.random.default_rng(0).random((2000, width), "f4") * (side - 1)
    grid = np.indices([side] * width, "f4").reshape(width, -1).T
    assert not find_near_copies(latents, grid, WorkerPool(1)).any()


def test_noisy_copies_of_collapsed_latents_are_found():
    generator = np.random.default_rng(0)
    reference = (generator.normal(size=(2000, 8)) @ generator.normal(size=(8, 256))).astype("f4")
    copies = reference[:300] + generator.normal(0, 0.6, (300, 256)).astype("f4")
    assert find_near_copies(copies, reference, WorkerPool(1)).mean() > 0.9


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_oversampled_train_rows_do_not_hide_a_leak(noise):
    dump = make_leaky_dump("train", 300, noise, 20)
    dump |= {key: dump[key].repeat(2, axis=0) for key in dump if key.startswith("train")}
    with pytest.raises(InputError, match=r"a leak: .*300 "):
        score(dump, "norm", bootstrap=0)


def make_binary_dump(train_count, row_count, width, seed=0):
    """Each column is 1 with probability 0.1 in the known class, and 0.5 in the unknown class."""
    generator, dump = np.random.default_rng(seed), {}
    for split in ("train", "val", "test"):
        labels = np.zeros(train_count, int) if split == "train" else generator.integers(2, size=row_count)
        dump[f"{split}_labels"] = labels
        dump[f"{split}_latents"] = generator.random((len(labels), width)) < 0.1 + 0.4 * labels[:, None]
    return dump


@pytest.mark.parametrize("width", [4, 8])
def test_oracle_is_trained_on_natural_duplicates(width):
    dump = make_binary_dump(600, 600, width)
    scores = {"optimal": dump["test_latents"].sum(axis=1)}
    results = score(dump, "oracle-linear", scores=scores, bootstrap=0).results
    optimal, oracle = sorted(results, key=lambda result: result.kind)
    assert oracle.oracle_rows == 600
    assert oracle.auroc == pytest.approx(optimal.auroc, abs=0.02)


@pytest.mark.parametrize("train_count", [10, 30])
def test_few_discrete_train_rows_are_no_leak(train_count):
    for seed in range(5):
        assert score(make_binary_dump(train_count, 300, 20, seed), "norm", bootstrap=0).results[0].auroc > 0.9
