"""What every reference layer is held to. The layers are listed in cases.py."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from nnexport import models
from tests.models.cases import BY_NAME, CASES

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")  # The twin's note on a copy it makes.


def float_tensors(tree):
    if isinstance(tree, torch.Tensor):
        return [tree] if tree.is_floating_point() else []
    parts = tree.values() if isinstance(tree, dict) else tree or ()
    return [tensor for part in parts for tensor in float_tensors(part)]


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def modes(case):
    """Eval mode, and training mode too where that gives another result."""
    model, inputs = case.build(), case.inputs() | case.options
    before, after = (float_tensors(model.train(mode)(**inputs))[0] for mode in (False, True))
    yield pytest.param(case, False, id=f"{case.name}-eval")
    if not torch.equal(before, after):
        yield pytest.param(case, True, id=f"{case.name}-train")


every_case = over(CASES)
every_case_and_mode = pytest.mark.parametrize(("case", "training"), [p for c in CASES for p in modes(c)])
every_twin = over([case for case in CASES if case.twin])


def observe(model, case, inputs, run=None):
    """All that one call does: its outputs, the gradients of a random mix of them, and the state it leaves."""
    inputs = copy.deepcopy(inputs)
    leaves = {f"input {i}": tensor.requires_grad_() for i, tensor in enumerate(float_tensors(inputs))}
    leaves |= {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    torch.manual_seed(1)
    outputs = (model if run is None else run)(**inputs, **case.options)
    torch.manual_seed(2)
    loss = sum((output * torch.randn(output.shape).to(output)).sum() for output in float_tensors(outputs))
    gradients = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))
    return {"outputs": outputs, "gradients": gradients, "state": model.state_dict()}


def test_every_public_layer_has_a_case():
    public = {getattr(models, name) for name in models.__all__}
    assert {case.layer for case in CASES} == set(filter(inspect.isclass, public))
    assert len(BY_NAME) == len(CASES)


@every_case
def test_holds_no_torch_nn_layer(case):
    bases = {base for module in case.build().modules() for base in type(module).__mro__}
    from_torch = {base for base in bases if base.__module__.startswith("torch")}
    assert from_torch <= {nn.Module, nn.Sequential, nn.ModuleList}


def arguments(function):
    return [(p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()]


@every_twin
def test_takes_the_twins_arguments(case):
    assert arguments(case.layer.forward) == arguments(case.twin.forward)
    if case.twin is nn.RNN:
        return  # Its signature is (*args, **kwargs); the cases pass its arguments by position.
    if issubclass(case.twin, nn.RNNBase):
        assert arguments(case.layer) == arguments(nn.RNNBase)[1:]
    elif "Norm" in case.twin.__name__ and "bias" not in inspect.signature(case.twin).parameters:  # torch 2.11
        assert [x for x in arguments(case.layer) if x[0] != "bias"] == arguments(case.twin)
    else:
        assert arguments(case.layer) == arguments(case.twin)


@every_twin
def test_starts_with_the_twins_weights(case, device):
    factory = {"device": device, "dtype": torch.float64} if case.build().state_dict() else {}
    states = []
    for layer in (case.layer, case.twin):
        torch.manual_seed(3)
        states.append(layer(*case.args, **case.kwargs, **factory).state_dict())
    assert list(states[0]) == list(states[1])  # An optimizer's checkpoint goes by this order.
    assert_close(states[0], states[1], rtol=0, atol=0)


@every_twin
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_outputs_and_gradients_equal_the_twins(case, training, device):
    ours = case.build(torch.float64, device).train(training)
    twin = case.build_twin(torch.float64, device).train(training)
    for batch in (3, 2):  # The second call starts from the running statistics that the first left.
        inputs = case.inputs(batch, dtype=torch.float64, device=device)
        assert_close(observe(ours, case, inputs), observe(twin, case, inputs), rtol=1e-10, atol=1e-10)


@every_case_and_mode
def test_gradcheck(case, training, device):
    model = case.build(torch.float64, device).train(training)
    inputs = case.inputs(dtype=torch.float64, device=device)
    leaves = [tensor.requires_grad_() for tensor in (*float_tensors(inputs), *model.parameters())]

    def call(*_):  # gradcheck perturbs the leaves in place.
        with torch.random.fork_rng():
            torch.manual_seed(1)  # The same dropout on every call.
            return tuple(float_tensors(model(**inputs, **case.options)))

    assert torch.autograd.gradcheck(call, leaves, fast_mode=True, nondet_tol=1e-10)


@every_case_and_mode
def test_compiles_without_a_graph_break(case, training, device):
    torch.compiler.reset()
    eager, model = (case.build(device=device).train(training) for _ in range(2))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    inputs = case.inputs(length=4, device=device)
    assert_close(observe(model, case, inputs, compiled), observe(eager, case, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@over([BY_NAME[name] for name in ("CNN", "LSTMCell", "TransformerEncoderLayer-pre_ln")])
def test_compiles_through_inductor(case, device):
    torch.compiler.reset()
    model, inputs = case.build(device=device), case.inputs(device=device)
    with torch.no_grad():
        assert_close(torch.compile(model, fullgraph=True)(**inputs), model(**inputs), rtol=1e-4, atol=1e-5)


@every_case
def test_exports_with_dynamic_axes(case, device, request):
    if torch.__version__ < "2.12" and case.name.startswith(("MaxPool1d", "AvgPool1d")):
        request.applymarker(pytest.mark.xfail(reason="torch.export fixes length % stride", strict=True))
    model = case.build(device=device)
    dynamic = case.map_specs(
        lambda spec: {i: Dim.DYNAMIC for i, axis in spec.axes().items() if axis == "batch" or not case.loops}
    )
    dynamic |= {name: (None,) * len(v) if isinstance(v, tuple) else None for name, v in case.options.items()}
    example = case.inputs(3, 5, device=device) | case.options
    exported = torch.export.export(model, (), example, dynamic_shapes=dynamic).module()
    for batch, length in [(4, 12), (1, 7)]:
        inputs = case.inputs(batch, 5 if case.loops else length, device=device) | case.options
        assert_close(exported(**inputs), model(**inputs))
