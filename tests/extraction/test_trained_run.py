"""`oracle extract` with the store of an `oracle train` run."""

from pathlib import Path

import numpy as np
import pytest
import torch
from extraction_support import write_rectangular_images
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from openset_oracle.featurestore import InputError, open_store
from openset_oracle.scoring import score
from openset_oracle.training import extract, load_model, train

pytestmark = pytest.mark.usefixtures("in_empty_directory")


@pytest.mark.parametrize("objective", ["hybrid", "triplet"])
def test_images_are_appended_as_unknown_classes(objective):
    original_store = open_store(train("digits", "run.h5", epochs=1, objective=objective))
    store = open_store(extract("run.h5", write_rectangular_images("photos", count=4), "new.h5"))
    assert store.classes[10:] == ("photos/blue", "photos/green", "photos/red")
    for name, array in original_store.splits["test"].arrays.items():
        assert_array_equal(store.splits["test"].arrays[name].read()[:-6], array.read())

    image = Image.open(store.splits["test"].ids[-1])
    # The reference must reproduce the pixels exactly: the resize, and then the grayscale conversion.
    # The triplet head amplifies a difference of one gray level to about 0.1 in the logits.
    pixels = np.asarray(image.resize((8, 8), Image.Resampling.BICUBIC).convert("L"))
    with torch.no_grad():
        outputs = load_model("new.safetensors")(torch.tensor(pixels)[None, None] / 255)
    expected_logits = outputs.logits[0].numpy()
    tolerance = 1e-4 * np.abs(expected_logits).max()
    assert_allclose(store.read("test", "logits")[-1], expected_logits, atol=tolerance)

    original_analysis = score(original_store, "max-logit").analyses[0]
    analysis = score(store, "max-logit").analyses[0]
    assert analysis.accuracy == original_analysis.accuracy
    assert analysis.is_unknown.sum() == original_analysis.is_unknown.sum() + 6
    for dataset in ("photos", "digits"):
        with pytest.raises(InputError, match=f"already contains {dataset}"):
            extract("new.h5", dataset, "duplicate.h5")


def test_added_class_with_a_known_name_is_not_unknown():
    train(write_rectangular_images("photos"), "run.h5", known="red,blue", epochs=0)
    write_rectangular_images("added", {"Red": (200, 0, 0), "gray": (99, 99, 99)})
    assert set(score(extract("run.h5", "added", "new.h5"), "max-logit").analyses[0].unknown) == {
        "green",
        "added/gray",
    }
    with pytest.raises(InputError, match="blue are known classes"):
        extract("run.h5", write_rectangular_images("more", {"blue": (0, 0, 200)}), "other.h5")


def test_missing_or_mismatched_weights_are_rejected():
    train("digits", "a.h5", epochs=1)
    train("digits", "b.h5", epochs=1, seed=1)
    Path("b.safetensors").replace("a.safetensors")
    for store_path, message in [("a.h5", "from another run"), ("b.h5", "needs its weights")]:
        with pytest.raises(InputError, match=message):
            extract(store_path, "digits", "new.h5")
