"""A stream is judged as it is used: with each side feeding its own state back."""

import numpy as np
import pytest
import torch
from torch import nn

import nnexport
from nnexport.graph.program import probe
from nnexport.loading.data.samples import load_samples
from nnexport.loading.data.split import Part
from nnexport.loading.model import load_model
from nnexport.verdict.state import find_state, with_true_states
from tests.jobs import ALL_INT8, error, layers, optimize


class Leaky(nn.Module):
    """Each step keeps the share `decay` of the state, and turns it."""

    def __init__(self, decay, width=48):
        super().__init__()
        self.carry, self.enter, self.head = (
            nn.Linear(a, b, False) for a, b in ((width, width), (8, width), (width, 64))
        )
        nn.init.orthogonal_(self.carry.weight, decay)

    def forward(self, x, z):
        z = self.carry(z) + self.enter(x)
        return {"y": self.head(z), "later": z}


class Cell(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.cell, self.first = nn.LSTMCell(6, 6), first

    def forward(self, x, h, c):
        h, c = self.cell(x, (h, c))
        return self.first(h), h, c


def state_of(model, data, **given):
    source = load_model(model)
    samples = load_samples(source, data)
    program, part = probe(source, samples), Part(samples, range(len(samples)), 8)
    return find_state(given, program, part, {}), part, program.original


def stream_data(z):
    return {"x": torch.randn(len(z), 8), "z": z}


@pytest.mark.parametrize(
    ("first", "rivals"),
    [(lambda h: h[:, :2], []), (lambda h: h.clone(), []), (lambda h: 2 * h, ["output_0"])],
)
def test_states_of_one_shape_go_in_order_and_are_exact_if_another_output_could_be_one(first, rivals):
    state, *_ = state_of(Cell(first), {name: torch.randn(16, 6) for name in "xhc"})
    assert state.pairs == {"h": "output_1", "c": "output_2"}
    assert (state.rivals, state.exact) == (rivals, bool(rivals))


def test_an_input_is_a_state_if_the_user_says_so_or_if_it_is_always_zero():
    assert state_of(Leaky(0.5), stream_data(torch.randn(16, 48)))[0] is None
    assert state_of(Leaky(0.5), stream_data(torch.randn(16, 48)), z="later")[0].pairs == {"z": "later"}
    assert state_of(Leaky(0.5), stream_data(torch.zeros(16, 48)))[0].pairs == {"z": "later"}


@pytest.mark.parametrize(
    ("given", "message"),
    [({"q": "later"}, "no input"), ({"z": "q"}, "no output"), ({"z": "y"}, "cannot be fed back")],
)
def test_a_pair_that_cannot_be_fed_back_is_refused(given, message):
    with pytest.raises(nnexport.InputError, match=message):
        state_of(Leaky(0.5), stream_data(torch.zeros(16, 48)), **given)


def test_streams_are_as_long_as_the_memory_and_calibration_sees_their_states():
    state, part, original = state_of(Leaky(0.95), stream_data(torch.zeros(64, 48)))
    assert not state.exact and 2 * np.log(0.01) / np.log(0.95) < state.steps < 260
    seen = np.concatenate([batch["z"] for batch in with_true_states(part, state, original)])
    settled = float(original.module.enter.weight.norm()) / (48 * (1 - 0.95**2)) ** 0.5
    assert seen[len(seen) // 2 :].std() == pytest.approx(settled, rel=0.25)


def late_error(model, result, steps):
    session, theirs = nnexport.load(result.path), torch.zeros(16, 48)
    ours = theirs.numpy()
    with torch.no_grad():
        for x in torch.randn(steps, 16, 8):
            (expected, theirs), (actual, ours) = model(x, theirs).values(), session(x.numpy(), ours).values()
    return error(expected, actual)


def test_an_error_that_adds_up_over_the_steps_is_seen_and_avoided(tmp_path):
    model, data = Leaky(0.98), stream_data(torch.zeros(96, 48))
    with pytest.warns(nnexport.DriftWarning, match="late in a stream"):
        rounded = optimize(model, data, tmp_path, skip=ALL_INT8, max_drift=0.03)
    assert rounded.report.outputs[0].error < 0.02 and late_error(model, rounded, 300) > 0.03
    with pytest.raises(AssertionError, match="late in a stream"):
        nnexport.assert_within_budget(model, rounded.path, data, threads=1)
    result = optimize(model, data, tmp_path, max_drift=0.03)
    assert result.report.ok and result.report.precision == "int8" and late_error(model, result, 300) < 0.03


def test_the_layers_of_a_state_that_is_never_forgotten_stay_exact(tmp_path):
    model = Leaky(1.0)
    result = optimize(model, stream_data(torch.randn(96, 48)), tmp_path, state="z=later", max_kl="off")
    found = layers(result.report)
    assert [found[name].precision for name in ("carry", "enter", "head")] == ["fp32", "fp32", "int8"]
    assert result.report.ok and result.report.state.exact and late_error(model, result, 2000) < 0.02


@pytest.mark.slow
def test_off_says_that_nothing_is_fed_back(tmp_path):
    report = optimize(Leaky(1.0), stream_data(torch.zeros(40, 48)), tmp_path, state="off").report
    assert report.state is None and layers(report)["enter"].precision == "int8"
