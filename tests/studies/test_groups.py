"""A study's `group` key reaches its training runs, and groups reach its statistics."""

from pathlib import Path

import numpy as np
from helpers import write_images
from inline_runner import InlineRunner

from openset_oracle.featurestore import open_store
from openset_oracle.studies import exposure, sweep
from openset_oracle.studies.outlier_exposure.summary import load_runs


def test_group_none_makes_subdirectories_independent(in_empty_directory):
    for name, mean in [("a", 50), ("b", 120), ("c", 200)]:
        write_images(f"data/{name}", {f"{name}{index}": mean for index in range(5)}, 4)
    has_groups = []
    for output, line in [("grouped", ""), ("independent", 'group = "none"')]:
        Path("study.toml").write_text(
            f'datasets = "./data"\nknown = "a,b"\nepochs = 0\ndetectors = "norm"\n{line}'
        )
        assert not sweep("study.toml", output, on=InlineRunner()).failures
        [store_path] = Path(output).glob("stores/*.h5")
        has_groups.append(open_store(store_path).splits["test"].groups is not None)
    assert has_groups == [True, False]


def test_groups_are_the_units_of_an_exposure_study(in_empty_directory):
    for name, mean in [("a", 50), ("b", 120)]:
        write_images(f"data/{name}", {f"{name}{index}": mean for index in range(5)}, 4)
    write_images("outliers", {"x": 0, "y": 200}, 2)
    options = {"objective": "hsc", "seeds": 3, "settings": {"epochs": 0, "width": 0.05}}
    cells = exposure("./data", "out", outliers="./outliers", targets="a", on=InlineRunner(), **options).cells
    rows = load_runs(cells, "test")["a"][cells[0].trial.arm][0]
    assert np.bincount(rows.units).tolist() == [4, 4]
