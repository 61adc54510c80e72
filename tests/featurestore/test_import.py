"""`oracle import`: the documented sources, the containers and the splits."""

import re
import shlex
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
import torch
from helpers import FAST_METHODS, ROOT, X, Y, compute_fingerprint, drop_keys, run_python
from numpy.testing import assert_array_equal
from sources import SOURCES

from openset_oracle.featurestore import import_features, inspect, open_store
from openset_oracle.scoring import score

DOCS_PAGE = (ROOT / "docs/features.md").read_text("utf-8")
DOCUMENTED_COMMANDS = re.findall(r"^# .*\noracle (import .*)", DOCS_PAGE, re.M)
SOURCES_WITH_ONE_KNOWN_CLASS = ("save_odds", "save_clam")

pytestmark = pytest.mark.usefixtures("in_empty_directory")


@pytest.mark.parametrize(
    ("save_source", "command"),
    list(zip(SOURCES, DOCUMENTED_COMMANDS, strict=True)),
    ids=[save_source.__name__ for save_source in SOURCES],
)
def test_documented_source_is_imported(save_source, command, oracle):
    *known_subsets, (unknown_latents, _) = save_source()
    status, output, errors = oracle(*shlex.split(command), "-o", "run.h5")
    assert status == 0, errors
    assert "sources" in output
    store = open_store("run.h5")
    stored_rows = {
        row.tobytes(): (split_name, label)
        for split_name, split in store.splits.items()
        for row, label in zip(store.read(split_name), split.labels, strict=True)
    }
    assert len(stored_rows) == len(unknown_latents) + sum(len(latents) for latents, _ in known_subsets)
    for row in unknown_latents:
        split_name, label = stored_rows[row.tobytes()]
        assert split_name != "train"
        assert label not in store.known
    label_pairs = {
        (source_label, stored_rows[row.tobytes()][1])
        for latents, labels in known_subsets
        for row, source_label in zip(latents, labels, strict=True)
    }
    assert len(label_pairs) == 3
    assert {stored_label for _, stored_label in label_pairs} == set(store.known)
    assert len(store.known) == (1 if save_source.__name__ in SOURCES_WITH_ONE_KNOWN_CLASS else 3)
    analysis = score(store, "lof", bootstrap=20).analyses[0]
    assert analysis.results[0].auroc > 0.95
    assert analysis.accuracy == (None if save_source.__name__ in SOURCES_WITH_ONE_KNOWN_CLASS else 1)
    has_own_logits = store.logit_count > 0 and "fitted_head" not in store.provenance
    assert has_own_logits == (save_source.__name__ in ("save_knn_ood", "save_vim", "save_state_dict"))


def test_first_documented_example(oracle):
    for name, rows in zip("abcd", [X[:150], X[150:200], X[200:260] + 5, X[260:] - 5], strict=True):
        np.save(name, rows)
    command = re.search(r"oracle (import .*)", DOCS_PAGE)[1]
    assert oracle(*command.split())[0] == 0
    summary = inspect("run.h5")
    assert (summary["known"], summary["unknown"]) == (["known"], ["c", "d"])
    status, output, errors = oracle("score", "run.h5", "-d", "paper")
    assert status == 0
    assert re.search(r"lof +1.0000", output)
    assert "logits" in errors
    assert "exists" in oracle(*command.split())[2]
    assert "also an input" in oracle(*command.replace("run.h5", "a.npy").split(), "--force")[2]


def test_plain_dump_keeps_its_content(dump):
    dump |= {"classes": np.array(list("abcde")), "known": np.array([2, 0, 1])}
    np.savez("dump", **dump)
    assert compute_fingerprint(import_features("dump.npz", "run.h5")) == compute_fingerprint(dump)
    assert compute_fingerprint(import_features(dump)) == compute_fingerprint(dump)


def test_store_contains_no_absolute_path(dump):
    np.savez("dump", **dump)
    store = import_features(Path("dump.npz").absolute(), "run.h5")
    assert str(Path.cwd()).encode() not in Path(store.name).read_bytes()


def save_matlab(latents, labels):
    with h5py.File("x.mat", "w", userblock_size=512) as file:
        matrix = file.create_dataset("X", data=latents.T.astype(float), chunks=True)
        matrix.attrs["MATLAB_class"] = np.bytes_("double")
        cells = [
            file.create_dataset(f"#refs#/{row}", data=np.array([[ord(str(label))]], "u2"))
            for row, label in enumerate(labels)
        ]
        for cell in cells:
            cell.attrs["MATLAB_class"] = np.bytes_("char")
        file["y"] = np.array([[cell.ref for cell in cells]], h5py.ref_dtype)
        file["y"].attrs["MATLAB_class"] = np.bytes_("cell")


def save_hdf5(latents, labels, **options):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("run/features", data=latents, **options)
        file["run/labels"] = labels.astype("S1")


def make_batches(values, batch_size):
    return list(torch.tensor(values).split(batch_size))


SAVE_FUNCTIONS = {
    "positional npz": lambda: np.savez("x", X.astype(">f8"), Y),
    "compressed npz": lambda: np.savez_compressed("x", X=np.asfortranarray(X), Y=Y[:, None].astype("f4")),
    "pooled axes": lambda: np.savez("x", feats=X[:, :, None, None], targets=Y, coords=X[:, :2]),
    "record array": lambda: np.save(
        "x", np.array(list(zip(X, Y, strict=True)), [("emb", "f4", 6), ("label", "i2")])
    ),
    "tensor tuple": lambda: torch.save((torch.tensor(X), torch.tensor(Y)), "x.pt"),
    "latent batches": lambda: torch.save({"emb": make_batches(X, 32), "y": Y.tolist()}, "x.pt"),
    "row lists": lambda: torch.save({"emb": list(torch.tensor(X)), "y": list(torch.tensor(Y))}, "x.pt"),
    "short batch lists": lambda: torch.save(
        {"features": make_batches(X, 100), "labels": make_batches(Y, 100)}, "x.pt"
    ),
    "batch tuples": lambda: torch.save(
        list(zip(make_batches(X, 50), make_batches(Y, 50), strict=True)), "x.pt"
    ),
    "MATLAB 7.3": lambda: save_matlab(X, Y),
    "HDF5": lambda: save_hdf5(X, Y),
    "zstd": lambda: save_hdf5(X, Y, **hdf5plugin.Zstd()),
    "blosc": lambda: save_hdf5(X, Y, **hdf5plugin.Blosc()),
}


@pytest.mark.parametrize("container", SAVE_FUNCTIONS)
def test_every_container_gives_the_same_store(container):
    SAVE_FUNCTIONS[container]()
    (path,) = Path().iterdir()
    expected = compute_fingerprint(import_features(X, labels=Y, known=[0, 1]))
    assert compute_fingerprint(import_features(path, "run.h5", known=[0, 1])) == expected


def test_streamed_blocks_keep_their_row_order():
    latents = np.random.default_rng(0).normal(size=(3000, 300)).astype("f4")
    np.save("c", latents)
    np.save("fortran", np.asfortranarray(latents))
    for name in ("c", "fortran"):
        store = import_features(f"{name}.npy", f"{name}.h5", labels=np.arange(3000) % 3, known="0,1")
        for split_name, split in store.splits.items():
            assert_array_equal(store.read(split_name), latents[split.ids])
            assert_array_equal(split.labels, split.ids % 3)


def test_drawn_splits_are_seeded_and_stratified():
    store, same_seed, other_seed = (
        import_features(X, labels=Y, unknown_labels=2, seed=seed) for seed in (0, 0, 1)
    )
    counts = {name: np.bincount(split.labels, minlength=3).tolist() for name, split in store.splits.items()}
    assert counts == {"train": [60, 60, 0], "val": [20, 20, 50], "test": [20, 20, 50]}
    assert compute_fingerprint(store) == compute_fingerprint(same_seed) != compute_fingerprint(other_seed)


def test_oracle_representation_pairs_with_its_store():
    store = import_features(X, labels=Y, known="0,1")
    oracle_store = import_features(X + 9 * Y[:, None], labels=Y, known="0,1", all_classes=True)
    headroom = score(store, FAST_METHODS[2:], oracle_rep=oracle_store).analyses[0].headroom
    assert headroom.best_on_oracle_representation.auroc == 1


@pytest.mark.parametrize(("groups", "dropped_count"), [(np.arange(300) % 30, 0), (np.arange(300) // 6, 60)])
def test_group_stays_in_one_split(groups, dropped_count):
    notes = []
    store = import_features(X, "run.h5", labels=Y, group=groups, known="0,1", note=notes.append)
    group_splits = {(group, name) for name, split in store.splits.items() for group in groups[split.ids]}
    assert len(group_splits) == len(set(groups))
    assert set(store.splits["train"].labels) == {0, 1}
    assert sum(map(len, store.splits.values())) == 300 - dropped_count
    assert any(f"Dropped {dropped_count} unknown rows" in note for note in notes) == bool(dropped_count)


def test_bootstrap_resamples_groups():
    """Twenty copies of each row add no information, so with groups they do not narrow the interval."""

    def compute_interval_width(copy_count, is_grouped):
        rows = np.repeat(np.arange(100, 300), copy_count)
        group = {"test": rows} if is_grouped else None
        store = import_features(train=X[:100], test={"x": X[rows], "y": Y[rows]}, known=0, group=group)
        result = score(store, "lof").results[0]
        return result.auroc_high - result.auroc_low

    expected_width = compute_interval_width(1, is_grouped=False)
    assert compute_interval_width(20, is_grouped=True) == expected_width
    assert 3 * compute_interval_width(20, is_grouped=False) < expected_width


def test_known_rows_without_labels_keep_their_logits(dump):
    latents, is_known = dump["test_latents"], dump["test_labels"] < 3
    for labels in (None, {"train": dump["train_labels"]}):
        store = import_features(
            train=dump["train_latents"],
            test=latents[is_known],
            unknown={"far": latents[~is_known]},
            labels=labels,
            head=(dump["head_weight"], dump["head_bias"]),
        )
        analysis = score(store, "max-logit").analyses[0]
        assert analysis.accuracy is None
        assert analysis.results[0].auroc == score(dump, "max-logit").results[0].auroc


def test_file_count_may_exceed_the_descriptor_limit():
    Path("slides").mkdir()
    for index, rows in enumerate(np.split(X, 100)):
        with h5py.File(f"slides/{index}.h5", "w") as file:
            file["features"] = rows
    code = """
import resource
from openset_oracle.featurestore import import_features
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
import_features("slides", "run.h5", group="file")
"""
    run_python(code)
    assert inspect("run.h5")["splits"]["train"]["groups"] == 60


def test_shards_in_lexicographic_order_are_sorted_naturally(oracle):
    for index, rows in enumerate(np.split(X, 12)):
        np.save(f"part_{index}", rows)
    np.save("y", Y)
    paths = sorted(Path().glob("part*"))
    assert oracle("import", *paths, "--labels", "y.npy", "--known", "0,1", "-o", "run.h5")[0] == 0
    assert compute_fingerprint("run.h5") == compute_fingerprint(import_features(X, labels=Y, known="0,1"))


def test_columns_of_an_unnamed_matrix_are_selected_by_position():
    np.save("data", np.c_[X, Y])
    store = import_features("data.npy:0..5", labels="6", known="0,1")
    assert compute_fingerprint(store) == compute_fingerprint(import_features(X, labels=Y, known="0,1"))


def test_npz_import_loads_no_heavy_library(dump):
    np.savez("dump", **drop_keys(dump, "val"))
    code = """
import sys
from openset_oracle.featurestore import import_features
import_features("dump.npz", "run.h5")
print(*sys.modules)
"""
    assert not set(run_python(code).split()) & {"torch", "numba", "pyarrow", "duckdb", "scipy"}
