"""State between calls, and the private copy's likeness to the caller's model."""

import collections
import copy
import functools
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

from nnexport.errors import InputError
from nnexport.graph.reference import checked_original
from nnexport.loading.data.samples import load_samples
from nnexport.loading.model import load_model
from tests.jobs import error, optimize, run_plain
from tests.support import Net, captured


def reference(model, data=None):
    source = load_model(model)
    return checked_original(source, load_samples(source, torch.randn(6, 4) if data is None else data))


def running_total(m, x):
    return x + m.kept.add_(1)


def previous_input(m, x):
    y, m.kept = x if m.kept is None else x + m.kept, x
    return y


def slow_average_behind_argmax(m, x):
    m.kept.mul_(1 - 1e-6).add_(1e-6 * x.mean(0))
    return (x - m.kept).argmax(1)


def peak(m, x):
    m.kept = torch.maximum(m.kept, x.abs().max())
    return x / m.kept


def delay_line(m, x):
    m.kept.append(x)
    return x + m.kept[-4] if len(m.kept) > 3 else x


def full_window(m, x):
    m.kept.append(x)
    return x - m.kept[0] / 2 if len(m.kept) == 30 else x


def warm_up(m, x):
    m.kept += 1
    return x * 2 if m.kept > 500 else x


def first_call(m, x):
    y, m.kept = x * 2 if m.kept else x, False
    return y


def entry(m, x):
    y = x + m.kept.get("last", 0)
    m.kept["last"] = x
    return y


def field(m, x):
    y, m.kept.last = x + m.kept.last, x.sum()
    return y


def through_data(m, x):
    m.kept.data += x.mean(0)
    return x + m.kept


@pytest.mark.parametrize(
    ("forward", "start", "name"),
    [
        (running_total, nn.Buffer(torch.zeros(4)), "kept"),
        (running_total, torch.zeros(4), "kept"),
        (previous_input, None, "kept"),
        (slow_average_behind_argmax, nn.Buffer(torch.zeros(4)), "kept"),
        (peak, torch.tensor(1e-3), "kept"),
        (peak, torch.tensor(6.0), "kept"),
        (full_window, collections.deque(maxlen=30), "kept"),
        (warm_up, np.zeros(1), "kept"),
        (delay_line, [], "kept"),
        (delay_line, collections.deque(maxlen=4), "kept"),
        (warm_up, 0, "kept"),
        (first_call, True, "kept"),
        (entry, {}, "kept"),
        (field, types.SimpleNamespace(last=0), "kept.last"),
        (through_data, nn.Parameter(torch.zeros(4)), "kept"),
    ],
)
def test_state_is_refused_by_name_and_the_model_is_left_alone(forward, start, name):
    inner = Net(forward, kept=copy.deepcopy(start))
    with pytest.raises(InputError, match=rf"changes '1\.{name}' when .* an input and an output"):
        reference(nn.Sequential(nn.Linear(4, 4), inner))
    assert torch.equal(inner.kept, start) if torch.is_tensor(start) else inner.kept == start


def test_only_what_is_read_again_is_named():
    def forward(m, x):
        m.calls, m.seen = m.calls + 1, x
        return previous_input(m, x)

    with pytest.raises(InputError, match="changes 'kept' when"):
        reference(Net(forward, kept=None, calls=0))


def test_state_in_a_closure_or_outside_the_model():
    total = 0

    def forward(m, x):
        nonlocal total
        total += 1
        return x + total

    with pytest.raises(InputError, match=r"changes 'function\.total'"):
        reference(Net(forward))
    assert total == 0

    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return x + Counting.calls

    with pytest.raises(InputError, match="global or class variable"):
        reference(Counting())


def test_caches_logs_and_scratch_space_are_not_state(tmp_path):
    def forward(m, x):
        if m.ramp is None or m.ramp.shape[0] < x.shape[1]:
            m.ramp = torch.arange(x.shape[1])[:, None] / 8
        m.calls.add_(1)
        m.scratch.copy_(m.fc.bias)
        m.hidden = m.fc(x) + m.ramp[: x.shape[1]]
        m.maps.append(m.hidden)
        return m.hidden * m.scratch

    buffers = {"calls": nn.Buffer(torch.tensor(0)), "scratch": nn.Buffer(torch.zeros(4))}
    model = Net(forward, fc=nn.Linear(4, 4), ramp=None, maps=[], **buffers)
    result = optimize(model, torch.randn(6, 5, 4), tmp_path, precision="fp32")
    assert (model.ramp, model.maps, model.calls, model.training) == (None, [], 0, True)
    assert not hasattr(model, "hidden") and not model.scratch.any()
    x = torch.randn(2, 11, 4)
    assert result.report.ok and error(model(x), *run_plain(result, x=x)) < 1e-5


def test_a_cache_keyed_by_size_leaves_that_axis_dynamic():
    def forward(m, x):
        return x + m.cache.setdefault(x.shape[1], torch.arange(x.shape[1]))

    model = Net(forward, cache={})
    reference(model)
    assert captured(model, x=torch.randn(2, 5)).inputs[0].shape == ("batch", "x_1") and not model.cache


def store(target, _module, _inputs, y):
    target["tap"] = y


class Recorder:
    def __init__(self, target):
        self.write = lambda *call: store(target, *call)

    def __call__(self, *call):
        self.write(*call)


def by_global_name(model):
    return eval("lambda *call: store(model.taps, *call)", {"store": store, "model": model})


def by_builtin_method(model):
    update = model.taps.update
    return lambda _module, _inputs, y: update(tap=y)


def by_nested_closure(model):
    both = (model.taps, "tap")

    def write(y):
        both[0][both[1]] = y

    return lambda _module, _inputs, y: write(y)


HOOKS = {
    "default": lambda model: lambda m, i, y, taps=model.taps: store(taps, m, i, y),
    "keyword default": lambda model: lambda *call, taps=model.taps: store(taps, *call),
    "closure": lambda model: lambda *call: store(model.taps, *call),
    "partial": lambda model: functools.partial(store, model.taps),
    "partial of a closure": lambda model: functools.partial(lambda _, *call: store(model.taps, *call), 0),
    "bound method": lambda model: types.MethodType(lambda self, *call: store(self.taps, *call), model),
    "bound closure": lambda model: types.MethodType(lambda _, *call: store(model.taps, *call), model.fc),
    "object": lambda model: Recorder(model.taps),
    "global": by_global_name,
    "builtin method": by_builtin_method,
    "nested closure": by_nested_closure,
}


def tapped(make_hook):
    model = Net(lambda m, x: m.fc(x).tanh() + m.taps["tap"], fc=nn.Linear(4, 4), taps={})
    model.fc.register_forward_hook(make_hook(model))
    model(torch.randn(1, 4))  # a stale entry hides a hook that writes elsewhere
    return model


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_writes_to_the_copy(kind):
    model, x = tapped(HOOKS[kind]), torch.randn(3, 4)
    stale = model.taps["tap"]
    (actual,) = reference(model)({"x": x.numpy()}).values()
    assert model.taps["tap"] is stale and error(model(x), actual) < 1e-6


@pytest.mark.slow
def test_a_hooked_model_is_exported(tmp_path):
    model, x = tapped(HOOKS["default"]), torch.randn(3, 4)
    result = optimize(model, torch.randn(6, 4), tmp_path, precision="fp32")
    assert error(model(x), *run_plain(result, x=x)) < 1e-5


def test_a_copy_that_differs_is_refused():
    def locked(model):
        recorder = Recorder(None)
        recorder.lock, recorder.write = threading.Lock(), functools.partial(store, model.taps)
        return recorder

    with pytest.raises(InputError, match="answers differently from the model itself"):
        reference(tapped(locked))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_model_in_training_and_another_precision_is_like_its_copy(dtype):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).to(dtype)
    reference(model)
    assert all(part.training for part in model.modules()) and model[1].num_batches_tracked == 0
