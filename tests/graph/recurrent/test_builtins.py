import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from nnexport.errors import InputError
from tests.graph.rolling.support import (
    TIME,
    Net2,
    assert_layers_accounted_for,
    assert_right,
    in_onnxruntime,
    in_torch,
    packed,
)
from tests.support import Net, mostly_slow


@pytest.mark.parametrize(
    ("make", "op", "count"),
    [
        (lambda: nn.LSTM(3, 64, 2, bidirectional=True), "LSTM", 2),
        (lambda: nn.GRU(3, 4, bias=False), "GRU", 1),
        pytest.param(
            lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True), "RNN", 1, marks=pytest.mark.slow
        ),
    ],
)
def test_a_builtin_layer_is_one_node_with_stored_weights(make, op, count):
    inputs = {"input": torch.randn(TIME, 2, 3)}
    graph, _ = packed(make(), **inputs)
    run, ops = in_onnxruntime(graph)
    assert ops.count(op) == count and "Split" not in ops
    for runner in (run, in_torch(graph)):
        assert_right(graph, runner, inputs)


@pytest.mark.parametrize(
    ("make", "total_length"),
    [
        (lambda: nn.GRU(3, 4, bidirectional=True), False),
        pytest.param(lambda: nn.RNN(3, 4, bidirectional=True), True, marks=pytest.mark.slow),
        (lambda: nn.LSTM(3, 4, bidirectional=True, proj_size=2), True),
    ],
)
def test_packed_sequences_keep_their_lengths(make, total_length):
    def forward(self, x, lengths):
        y, state = self.rnn(pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False))
        total = x.shape[1] if total_length else None
        return pad_packed_sequence(y, batch_first=True, padding_value=-1.0, total_length=total), state

    graph, _ = packed(Net2(forward, rnn=make()), x=torch.randn(2, TIME, 3), y=torch.tensor([4, TIME]))
    assert_layers_accounted_for(graph)
    run, _ = in_onnxruntime(graph)
    for time, lengths in ((12, [3, 11, 1]), (1, [1])):
        batch = {"x": torch.randn(len(lengths), time, 3).numpy(), "y": np.array(lengths)}
        for runner in (run, in_torch(graph)):
            for expected, actual in zip(graph.original(batch).values(), runner(batch), strict=True):
                np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


def sorted_in_numpy(x, lengths):
    lengths = lengths.numpy()
    return x.index_select(0, torch.from_numpy(np.argsort(-lengths))), np.sort(lengths)[::-1].copy()


UNPACKED = {
    "list": lambda x, lengths: (x, lengths.tolist()),
    "array": lambda x, lengths: (x, lengths.cpu().numpy()),
    "list of an array": lambda x, lengths: (x, list((lengths.data.numpy() + 1) // 2)),
    "list of tensors": lambda x, lengths: (x, list(lengths)),
    "cut to the longest": lambda x, lengths: (x[:, : max(lengths.tolist())], lengths.tolist()),
    "sorted in NumPy": sorted_in_numpy,
}


@pytest.mark.parametrize("name", mostly_slow(UNPACKED, quick=["list", "sorted in NumPy"]))
def test_lengths_may_leave_torch_before_they_pack_a_sequence(name):
    def forward(self, x, lengths):
        return self.rnn(pack_padded_sequence(*UNPACKED[name](x, lengths), True, enforce_sorted=False))[1]

    graph, _ = packed(Net2(forward, rnn=nn.GRU(3, 4)), x=torch.randn(2, TIME, 3), y=torch.tensor([4, TIME]))
    batch = {"x": torch.randn(3, 12, 3).numpy(), "y": np.array([3, 11, 1])}
    (expected,), (actual,) = graph.original(batch).values(), in_onnxruntime(graph)[0](batch)
    np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("use", [lambda y: y, lambda y: y.data.mean(0)])
def test_the_rows_of_a_packed_sequence_are_not_silently_padded(use):
    model = Net(lambda self, x: use(self.rnn(pack_padded_sequence(x, [3, 2]))[0]), rnn=nn.GRU(3, 4))
    with pytest.raises(InputError, match="pad_packed_sequence"):
        packed(model, x=torch.randn(TIME, 2, 3))
