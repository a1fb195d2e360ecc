import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.export.editing import Editor
from nnexport.export.exporter import export
from nnexport.export.standard import lower_remaining
from nnexport.graph.graph import same, shape, taps
from nnexport.graph.layers import Rows
from nnexport.passes.prune_rows import prune_rows
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.tensors import resized
from tests.support import Net, assert_same_values, captured, check_pass, mostly_slow

aten = torch.ops.aten
WORK = (aten.linear.default, aten.scaled_dot_product_attention.default, aten.matmul.default, aten.bmm.default)


def linears(function, names="ab"):
    return Net(function, **{name: nn.Linear(8, 8) for name in names})


def pruned(model, applied=1, lengths=(2, 9)):
    """Also checks that time stayed dynamic, by running other lengths."""
    graph = check_pass(prune_rows, model, applied=applied, x=torch.randn(3, 6, 8))
    assert not isinstance(shape(next(iter(graph.module.graph.nodes)))[1], int)
    for length in lengths:
        assert_same_values(graph, {"x": torch.randn(2, length, 8).double()})
    return graph


def one_row(graph):
    """For each matrix product, whether it is computed for a single row."""
    return [any(same(size, 1) for size in shape(node)) for node in graph.nodes(*WORK)]


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


def attend(net, x, **options):
    mixed = F.scaled_dot_product_attention(heads(net.a(x)), heads(x), heads(x), **options)
    return net.b(mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    "index", mostly_slow([0, -1, 1, slice(1), slice(-1, None)], [0, slice(-1, None)]), ids=str
)
def test_a_residual_block_computes_one_row(index):
    def block(net, x):
        y = net.a(x)
        gate, value = net.b(F.rms_norm(y, (8,))).chunk(2, -1)
        z = y + torch.cat([F.silu(gate) * value, value.softmax(-1)], -1) * x[:, :, :1]
        return ((z - z.mean(-1, keepdim=True)) / z.var(-1).sqrt().unsqueeze(-1))[:, index]

    assert one_row(pruned(linears(block))) == [True, True]


def test_taps_say_which_rows_they_hold():
    graph = pruned(linears(lambda net, x: net.b(net.a(x.transpose(0, 1)).permute(1, 0, 2))[:, -1]))
    rows = {tap.call.name: tap.rows for node in graph.nodes() for tap in taps(node) if tap.side == "out"}
    assert rows == {"a": (Rows(0, -1, None),), "b": (Rows(1, -1, None),), "": ()}


def test_several_rows_of_a_fixed_axis_and_then_one_of_those():
    def model(net, x):
        mixed = attend(net, x + torch.ones(6, 1), is_causal=True)
        return mixed[:, 1:4].softmax(1), net.c(net.d(x + torch.ones(6, 1))[:, -2:].relu())[:, 0]

    graph = check_pass(prune_rows, linears(model, "abcd"), applied=3, x=torch.randn(3, 6, 8))
    assert [shape(node)[-2] for node in graph.nodes(*WORK)] == [3, 3, 3, 1, 1]


@pytest.mark.parametrize("index", mostly_slow([0, -1, -2], quick=[-1, -2]), ids=str)
def test_causal_attention_keeps_each_query_at_its_position(index):
    graph = pruned(linears(lambda net, x: attend(net, x, is_causal=True, scale=0.3)[:, index]))
    assert one_row(graph) == [True] * 3


def test_a_value_that_is_both_query_and_key_stays_whole():
    def shared(net, x):
        y = net.a(x)
        return F.scaled_dot_product_attention(y, y, y, attn_mask=x @ x.transpose(1, 2))[:, -1]

    assert one_row(pruned(linears(shared))) == [False, True, True]


def test_branches_that_want_the_same_row_share_it():
    def fork(net, x):
        y = net.a(x)
        return y.relu()[:, 0], y.tanh()[:, :1]

    assert one_row(pruned(linears(fork))) == [True]


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: (y[:, 0], y),
        lambda y: y[:, 0] + y[:, 1],
        lambda y: y.softmax(1)[:, 0],
        lambda y: (y - y.mean(1, keepdim=True))[:, 0],
        lambda y: y.reshape(y.shape[0], 8, -1).transpose(1, 2)[:, 0],
        lambda y: y[:, :3],
        lambda y: y.cumsum(1).relu()[:, -1],
    ],
    ids=["all", "two rows", "softmax", "mean", "reshape", "may exceed the input", "no work saved"],
)
def test_rows_that_are_needed_are_kept(tail):
    assert one_row(pruned(linears(lambda net, x: tail(net.a(x))), applied=0, lengths=())) == [False]


def test_torch_encoder_layer_stops_at_the_packed_projection():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert one_row(pruned(Net(lambda net, x: net.layer(x)[:, 0], layer=layer))) == [False] + [True] * 4


def test_torch_attention_with_explicit_products():
    model = Net(lambda net, x: net.mha(x, x, x)[0][-1], mha=nn.MultiheadAttention(8, 2))
    assert one_row(pruned(model)) == [False] + [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "vision"])
def test_a_classifier_computes_its_last_block_for_token_zero(kind):
    transformers = pytest.importorskip("transformers")
    if kind == "text":
        config = transformers.DistilBertConfig(vocab_size=30, dim=8, n_layers=2, n_heads=2, hidden_dim=16)
        model = transformers.DistilBertForSequenceClassification(config)
        mask = (torch.arange(6) < torch.tensor([[6], [4], [2]])).long()
        inputs = {"input_ids": torch.randint(30, (3, 6)), "attention_mask": mask}
    else:
        sizes = {"hidden_size": 8, "intermediate_size": 16, "image_size": 8, "patch_size": 4}
        config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
        model = transformers.ViTForImageClassification(config)
        inputs = {"pixel_values": torch.randn(3, 3, 8, 8)}
    graph = check_pass(prune_rows, model, applied=1, **inputs)

    first_block, last_block = one_row(graph)[:7], one_row(graph)[7:14]
    assert not any(first_block)
    assert sorted(last_block[:3]) == [False, False, True] and all(last_block[3:])
    if kind == "text":
        longer = resized(graph.example, [(name, 1) for name in inputs], 11)
        assert_same_values(graph, {name: torch.tensor(x) for name, x in longer.items()})


def test_the_onnx_file_runs_at_any_length():
    model = linears(lambda net, x: attend(net, x, is_causal=True)[:, -2])
    graph = captured(model, x=torch.randn(3, 6, 8))
    assert [outcome.applied for outcome in prune_rows(graph)] == [True]
    graph.tidy()
    onnx_model = export(graph).model
    lower_remaining(Editor(onnx_model))
    runner = OrtRunner(ir.to_proto(onnx_model).SerializeToString(), threads=1)
    for length in (2, 3, 9):
        x = torch.randn(2, length, 8)
        torch.testing.assert_close(torch.tensor(runner({"x": x.numpy()})["output"]), model(x))
