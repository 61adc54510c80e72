"""`StoreWriter`: a store from the user's own loop."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import X, Y, compute_fingerprint

from openset_oracle.featurestore import InputError, StoreWriter

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def test_batches_give_the_same_store_as_a_dump(dump):
    head = torch.nn.Linear(12, 3)
    head.load_state_dict(
        {"weight": torch.tensor(dump["head_weight"]), "bias": torch.tensor(dump["head_bias"])}
    )
    with StoreWriter("run.h5", head=head) as writer:
        for start in range(0, 200, 32):
            for split in ("test", "val", "train"):
                latents, labels, ids = (
                    torch.tensor(dump[f"{split}_{role}"][start : start + 32])
                    for role in ("latents", "labels", "ids")
                )
                writer.add(split, latents.requires_grad_(), labels, ids=ids)
                latents.detach().zero_()  # The caller may reuse its buffer.
        assert not list(Path().iterdir())
    assert compute_fingerprint("run.h5") == compute_fingerprint(dump)


def test_invalid_batch_is_rejected_immediately_and_leaves_no_store():
    invalid_batches = [
        ("has 5 columns", (X[:, :5], Y)),
        ("300 latents, 2 labels", (X, Y[:2])),
        ("first had", (X,)),
    ]

    def write_batches():
        with StoreWriter("run.h5") as writer:
            writer.add("train", X, Y)
            for message, batch in invalid_batches:
                with pytest.raises(InputError, match=message):
                    writer.add("train", *batch)
            writer.add("test", X * np.inf, unknown="far")

    with pytest.raises(InputError, match="inf in row 0"):
        write_batches()
    assert not list(Path().iterdir())
