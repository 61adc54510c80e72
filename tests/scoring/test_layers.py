"""Further layers: importing them, and `--layer all`."""

import json

import h5py
import numpy as np
import pytest
from helpers import compute_auroc
from numpy.testing import assert_array_equal

from openset_oracle.featurestore import InputError, StoreWriter, import_features, open_store
from openset_oracle.scoring import save_plots, score

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def make_rows(seed, class_count):
    """Class 2 differs only in block2, and class 3 only in block10. The latents show neither."""
    generator, labels = np.random.default_rng(seed), np.arange(100 * class_count) % class_count
    noise = generator.normal(size=(4, len(labels), 4)).astype("f4")
    shifts = {
        "block1": 0 * labels,
        "block2": 4 * (labels == 2),
        "block10": 4 * (labels == 3),
        "features": 0 * labels,
    }
    return {
        name: rows + shifts[name][:, None].astype("f4") for name, rows in zip(shifts, noise, strict=True)
    } | {"y": labels}


def import_rows(val_class_count=4, **options):
    splits = {"train": make_rows(0, 2), "val": make_rows(1, val_class_count), "test": make_rows(2, 4)}
    return import_features(**splits, latents="features", layers="all", head="none", **options)


def test_import_and_store_writer_keep_the_layers_in_order():
    store = import_rows(output="run.h5")
    assert store.layers == ["block1", "block2", "block10"]
    assert_array_equal(store.read("test", "layers/block2"), make_rows(2, 4)["block2"])
    np.savez(
        "all",
        **{
            f"{split}_{key}": value
            for split, seed in [("train", 0), ("test", 2)]
            for key, value in make_rows(seed, 2 + seed).items()
        },
    )
    assert import_features("all.npz", latents="features", layers="block10,block1").layers == [
        "block10",
        "block1",
    ]
    with pytest.raises(InputError, match="block7"):
        import_features("all.npz", latents="features", layers="block7")
    with StoreWriter("written.h5") as writer:
        for split, rows in [("train", make_rows(0, 2)), ("test", make_rows(2, 4))]:
            writer.add(
                split, rows["features"], rows["y"], layers={"late": rows["block10"], "early": rows["block2"]}
            )
    assert open_store("written.h5").layers == ["late", "early"]
    assert compute_auroc("written.h5", "centre", layer="early") == compute_auroc(
        store, "centre", layer="block2"
    )


def test_val_rows_choose_and_fuse_the_layers_that_have_the_signal(oracle):
    import_rows(output="run.h5")
    arguments = [
        "score",
        "run.h5",
        "--layer",
        "all",
        "-d",
        "centre",
        "-d",
        "oracle-linear",
        "--bootstrap",
        "50",
    ]
    results = json.loads(oracle(*arguments, "--format", "json")[1])["results"]
    records = {(record["detector"], record["layer"]): record for record in results}
    for layer in ("block1", "block2", "block10"):
        assert records["centre", layer]["auroc"] == compute_auroc("run.h5", "centre", layer=layer)
    fused, (best,) = (
        records["fused-layers", None],
        [record for record in results if record["detector"] == "best-layer"],
    )
    assert set(fused["choice"].split(" + ")) == {"centre@block2", "centre@block10"}
    assert best["auroc"] == pytest.approx(records["centre", best["layer"]]["auroc"])
    assert fused["auroc"] > 0.95 > 0.8 > best["auroc"] > 0.7 > records["centre", "latents"]["auroc"]
    assert "block10  centre" in oracle(*arguments)[1]
    report = score("run.h5", "centre", layer="all", compare="fused-layers", bootstrap=20)
    assert [difference.difference_high < 0 for difference in report.differences] == [True, True]
    assert "layers.png" in [path.name for path in save_plots(report, "plots")]


def test_without_val_unknowns_the_deeper_layers_are_fused():
    fused = score(import_rows(2), "centre", layer="all", bootstrap=0).results[-1]
    assert (fused.choice, fused.tuned_on) == ("centre@block10 + centre@latents", None)


def test_latents_is_a_layer_name():
    store = import_rows()
    assert compute_auroc(store, "centre", layer="latents") == compute_auroc(store, "centre")


def test_all_layers_need_a_method_without_logits():
    splits = {"train": make_rows(0, 2), "test": make_rows(2, 4)}
    with pytest.raises(InputError, match="none of the methods runs on the further layers"):
        score(import_features(**splits, latents="features", layers="all"), "max-logit", layer="all")


def test_layer_is_verified_only_when_it_is_used():
    import_rows(output="run.h5")
    with h5py.File("run.h5", "r+") as file:
        file["test/layers/block1"][0, 0] += 1
    score("run.h5", "centre", bootstrap=0)
    score("run.h5", "centre", layer="block2", bootstrap=0)
    with pytest.raises(InputError, match="block1 does not match its checksum"):
        score("run.h5", "centre", layer="all", bootstrap=0)
