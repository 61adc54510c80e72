"""A cached plan is invalidated by a change to any image that it depends on."""

from pathlib import Path

import pytest

from openset_oracle.studies.execution.plan_cache import PlanCache


@pytest.mark.parametrize("dataset", ["lists/train.txt", "lists"])
def test_edited_image_of_a_labelled_list_invalidates_the_plan(tmp_path, dataset):
    for directory in ("images", "lists"):
        (tmp_path / directory).mkdir()
    for name in "ab":
        (tmp_path / f"images/{name}.png").write_bytes(b"1")
    (tmp_path / "lists/train.txt").write_text("a.png 0\nb.png 1\n")

    def get_plan(value):
        cache = PlanCache(Path(tmp_path, "plan.json"), "code", None)
        plan = cache.get_or_compute("inputs", [str(tmp_path / dataset)], lambda: value)
        cache.save()
        return plan

    assert (get_plan("first"), get_plan("second")) == ("first", "first")
    (tmp_path / "images/b.png").write_bytes(b"22")
    assert get_plan("third") == "third"
