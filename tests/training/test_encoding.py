"""The encoding loop, with an encoder that has several outputs and inputs that are not tensors."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from openset_oracle.training.encoding import (
    PreallocatedBuffer,
    SpooledBuffer,
    encode_batches,
    use_evaluation_mode,
)

BATCHES = [["a", "bcd"], ["ef"]]


class TextLengthEncoder:
    def __init__(self):
        self.model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Dropout().eval())

    def activate(self):
        return use_evaluation_mode(self.model)

    def encode_batch(self, texts):
        lengths = self.model(torch.tensor([[float(len(text)), 1] for text in texts]))
        return {"latents": lengths, "layers/negated": -lengths}


def test_both_buffers_collect_every_output_in_order(tmp_path):
    encoder, row_counts = TextLengthEncoder(), []
    in_memory = encode_batches(encoder, BATCHES, lambda _: PreallocatedBuffer(3, tmp_path), row_counts.append)
    on_disk = encode_batches(encoder, BATCHES, lambda name: SpooledBuffer(name, tmp_path), row_counts.append)
    expected = np.array([[1, 1], [3, 1], [2, 1]])
    for name, sign in [("latents", 1), ("layers/negated", -1)]:
        assert_array_equal(in_memory[name], sign * expected)
        assert_array_equal(on_disk[name].read(), sign * expected)
    assert row_counts == [2, 1, 2, 1]


def test_failing_loader_runs_outside_inference_mode_and_restores_training_modes(tmp_path):
    def iter_batches():
        yield BATCHES[0]
        assert not torch.is_inference_mode_enabled()
        raise OSError("unreadable input")

    encoder = TextLengthEncoder()
    with pytest.raises(OSError, match="unreadable input"):
        encode_batches(encoder, iter_batches(), lambda name: SpooledBuffer(name, tmp_path), lambda _: None)
    assert [layer.training for layer in encoder.model] == [True, False]
