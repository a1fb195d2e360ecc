"""The private copy of a module, and what is refused in one."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from nnexport.errors import InputError
from nnexport.loading.model import describe, load_model


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.rnn = nn.Embedding(5, 4, max_norm=0.1), nn.Dropout(0.5), nn.GRU(4, 4)
        self.head = lambda x: self.drop(x)
        self.lock = threading.Lock()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        return self.head(self.rnn(self.embed(ids))[0])


def test_the_callers_module_is_shared_but_never_changed():
    model, ids = Awkward(), torch.arange(5)
    before = copy.deepcopy(model.state_dict())
    source = load_model(model)
    seen = []
    source.module.drop.register_forward_hook(lambda *_: seen.append(1))
    result = source.module(ids)
    torch.testing.assert_close(model.state_dict(), before)
    assert all(m.training for m in model.modules())
    assert all(p.requires_grad for p in model.parameters())
    assert source.module.rnn.weight_ih_l0.data_ptr() == model.rnn.weight_ih_l0.data_ptr()
    torch.testing.assert_close(result, model.eval()(ids))
    assert seen == [1]
    assert source.name == "Awkward"


def test_wrappers_are_removed_at_any_depth():
    inner = nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager"), nn.ReLU())
    inner[1].compile(backend=lambda *_: pytest.fail("compiled"))
    module = load_model(nn.DataParallel(inner)).module
    described = [describe(m, path) for path, m in module.named_modules()]
    assert described == [("", "Sequential"), ("0", "Linear"), ("1", "ReLU")]
    assert module(torch.ones(2)).shape == (2,)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "apply",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_computed_weights_are_baked_on_the_copy_only(apply):
    model, x = apply(nn.Linear(4, 4)), torch.randn(2, 4)
    before = copy.deepcopy(model.state_dict())
    module = load_model(model).module
    assert module.state_dict().keys() == {"weight", "bias"}
    assert type(module) is nn.Linear and not parametrize.is_parametrized(module)
    torch.testing.assert_close(model.state_dict(), before)
    torch.testing.assert_close(module(x), model.eval()(x))


@pytest.mark.parametrize(("value", "word"), [(float("nan"), "NaN"), (-float("inf"), "infinite")])
@pytest.mark.parametrize("name", ["0.weight", "1.running_var"])
def test_a_broken_weight_is_named(name, value, word):
    model = nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40))
    model.state_dict()[name].view(-1)[17] = value
    with pytest.raises(InputError, match=f"{name} holds {word}"):
        load_model(model)


def test_a_mask_may_be_infinite():
    model = nn.Linear(2, 2)
    model.register_buffer("future", nn.Transformer.generate_square_subsequent_mask(3))
    assert load_model(model).module.future.isinf().sum() == 3


def nested(depth, width=1):
    model = nn.ReLU()
    for _ in range(depth):
        model = nn.Sequential(*[model] * width)
    return model


def huge():
    model = nn.Linear(1, 1)
    model.weight = nn.Parameter(torch.zeros(1).expand(10**6, 10**6))
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nested(70), "64 levels"),
        (lambda: nested(12, width=10), "100,000 modules"),
        (huge, "limit of 64 GiB"),
        (lambda: nn.LazyLinear(2), "Lazy layers"),
        (lambda: nn.Linear(2, 2, device="meta"), "meta device"),
        (lambda: nn.ModuleDict({'a"b': nn.ReLU()}), "Rename it"),
        (lambda: nn.Linear(2, 2).state_dict(), "Load it into its model"),
    ],
)
def test_what_cannot_be_used(make, message):
    with pytest.raises(InputError, match=message):
        load_model(make())


def test_a_layers_name_never_becomes_code(capsys):
    name = 'a" if print("ran") else "b'
    model = nn.Sequential()
    model.add_module(name, nn.Linear(2, 2))
    module, x = load_model(model).module, torch.ones(2)
    torch.testing.assert_close(torch.export.export(module, (x,)).module()(x), model(x))
    assert [describe(m, path)[0] for path, m in module.named_modules()] == ["", name]
    assert capsys.readouterr().out == ""
