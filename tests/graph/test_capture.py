import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.errors import InputError
from nnexport.graph.layers import Call
from tests.jobs import ALL_INT8, error, optimize, run_plain
from tests.support import Net, assert_same_values, captured, op_counts


def test_in_place_operations_and_a_module_called_twice():
    def forward(m, x):
        y = m.fc(x)
        m.relu(y)  # in place, and its result is dropped
        y += 1
        x.mul_(2)
        return m.fc(y) + x

    x = torch.randn(2, 4, dtype=torch.float64)
    graph = captured(Net(forward, fc=nn.Linear(4, 4), relu=nn.ReLU(inplace=True)).double(), x=x)
    assert list(graph.layers) == [Call("fc"), Call("relu"), Call("fc", 1), Call("")]
    assert_same_values(graph, {"x": torch.randn(5, 4, dtype=torch.float64)})


def test_every_form_of_a_linear_map_becomes_linear():
    def forward(m, x):
        flat = torch.addmm(m.fc.bias, x.view(-1, 4), m.fc.weight).view(*x.shape)
        return (F.dropout(flat, training=False).tanh() @ m.fc.weight.t()).contiguous()

    graph = captured(Net(forward, fc=nn.Linear(4, 4)).double(), x=torch.randn(2, 3, 4, dtype=torch.float64))
    assert op_counts(graph) == {"linear": 2, "tanh": 1}
    assert graph.inputs[0].shape == ("batch", "x_1", 4)
    assert_same_values(graph, {"x": torch.randn(3, 7, 4, dtype=torch.float64)})


def test_a_layer_whose_output_is_dropped_says_so():
    graph = captured(
        Net(lambda m, x: [m.a(x), m.b(x)][0], a=nn.Linear(4, 4), b=nn.Linear(4, 4)), x=torch.randn(2, 4)
    )
    assert "do not depend" in graph.layers[Call("b")].unmeasured


def test_a_layer_whose_output_is_all_that_follows_a_block_without_gradients():
    def forward(m, x):
        with torch.no_grad():
            x = x.sin()
        return m.head(x)

    x = torch.randn(2, 4, dtype=torch.float64)
    assert_same_values(captured(Net(forward, head=nn.Linear(4, 4)).double(), x=x), {"x": x})


def test_a_branch_on_values_names_the_line_and_a_remedy():
    def forward(m, x):
        if x.sum() > 0:
            return x
        return -x

    with pytest.raises(InputError, match=r"test_capture.py:\d+:\n +if x.sum\(\) > 0:\n.*\n.*torch.cond"):
        captured(Net(forward), x=torch.randn(2, 4))


@pytest.mark.parametrize(
    "gradient",
    [
        lambda y, x: torch.autograd.grad(y, x)[0],
        lambda y, x: y.backward() or x.grad,
    ],
)
def test_a_gradient_inside_forward_is_refused_with_its_line(gradient, tmp_path):
    @torch.enable_grad()
    def forward(m, x):
        return gradient(m.energy(x.requires_grad_()).sum(), x)

    with pytest.raises(InputError, match=r"takes a gradient at test_capture.py:\d+ \(`lambda y, x"):
        optimize(Net(forward, energy=nn.Linear(4, 1)), torch.randn(8, 4), tmp_path)


def test_dropout_that_stays_on_is_refused():
    with pytest.raises(InputError, match="random numbers"):
        captured(Net(lambda m, x: F.dropout(x, 0.5)), x=torch.randn(2, 4))


@pytest.mark.parametrize(
    ("forward", "least"), [(lambda m, x: m.table[x], -5), (lambda m, x: m.table.index_select(0, x), 0)]
)
def test_rows_picked_from_a_matrix_are_a_lookup(forward, least):
    graph = captured(Net(forward, table=nn.Parameter(torch.randn(5, 4))).double(), x=torch.randint(5, (3,)))
    assert op_counts(graph)["embedding"] == 1
    assert_same_values(graph, {"x": torch.arange(least, 5)})


@pytest.mark.slow
def test_a_decoder_with_a_causal_mask_is_captured_and_its_cross_attention_quantized(tmp_path):
    def forward(m, x):
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return m.decoder(x, x.flip(1), tgt_mask=mask)

    layer = nn.TransformerDecoderLayer(32, 2, 64, batch_first=True)
    model = Net(forward, decoder=nn.TransformerDecoder(layer, 1)).eval()
    result = optimize(model, torch.randn(32, 6, 32), tmp_path, skip=ALL_INT8)
    assert not [
        entry.reason for entry in result.report.passes if entry.name == "quantize" and not entry.applied
    ]
    x = torch.randn(3, 9, 32)
    assert error(model(x), *run_plain(result, x=x)) < 0.03
