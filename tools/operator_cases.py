"""Small models of one operator each, with their inputs, from torch's own table of operators."""

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

with torch.backends.__allow_nonbracketed_mutation():  # or the import freezes the backends' flags for good
    from torch.testing._internal.common_methods_invocations import op_db

Inputs = list[np.ndarray]

_LEFT_OUT = {
    "random": r"^(rand|bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal|uniform)"
    r"|dropout|rrelu|fractional_max_pool|lowrank|empty|^resize",  # the last two give undefined values
    "sparse": r"sparse",
    "masked": r"^masked\.",
    "special": r"^special\.|^(polygamma|igamma|i0)",  # the latter are other names of torch.special's
    "losses": r"_loss|cross_entropy|kl_div",
    "internal": r"^_[a-z]|^native_|^torch\.|^jiterator|triton|backward",
}
_CONSIDERED = 60  # samples; a few operators have thousands

OPERATORS = {
    op.full_name: op
    for op in op_db
    if torch.float32 in op.supported_dtypes("cpu")
    and not re.search("|".join(_LEFT_OUT.values()), op.full_name)
}


class Call(nn.Module):
    """A sample's tensors are the inputs, and its other arguments are constants."""

    def __init__(self, name: str, sample: Any) -> None:
        super().__init__()
        leaves, layout = tree_flatten((sample.input, sample.args, sample.kwargs))
        constants = [... if torch.is_tensor(leaf) else [leaf] for leaf in leaves]
        operator = OPERATORS[name].op

        def call(tensors: Iterator[Tensor]) -> Any:
            given = [next(tensors) if leaf is ... else leaf[0] for leaf in constants]
            first, args, kwargs = tree_unflatten(given, layout)
            return operator(first, *args, **kwargs)

        self.call = call

    def forward(self, x: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(y for y in tree_leaves(self.call(iter(x))) if torch.is_tensor(y))

    def answer(self, inputs: Inputs) -> list[Tensor] | None:
        """None if torch refuses these inputs."""
        try:
            return list(self([torch.tensor(x) for x in inputs]))
        except Exception:
            return None


@dataclass
class Case:
    text: str  # the arguments, with shapes for tensors
    model: Call
    given: Inputs
    fresh: Inputs


def cases(name: str, count: int) -> list[Case]:
    """The first sample that can be a model, and others that differ from it in the form of their arguments.

    A model takes a tensor with an axis and no empty one, and returns a tensor.
    """
    usable = []
    for sample, again in zip(_drawn(name, seed=0), _drawn(name, seed=1), strict=False):
        given = _inputs(sample)
        if any(x.ndim for x in given) and all(x.size for x in given):
            fresh = _inputs(again) if _text(again) == _text(sample) else scaled(given, 0.9)
            usable.append((_form(sample), Case(_text(sample), Call(name, sample), given, fresh)))
    usable = [(form, case) for form, case in usable if _can_be_judged(case)]
    usable[1:] = random.Random(name).sample(usable[1:], len(usable[1:]))
    forms = [form for form, _ in usable]
    order = sorted(range(len(usable)), key=lambda n: forms[:n].count(forms[n]))
    return [usable[n][1] for n in order[:count]]


def _can_be_judged(case: Case) -> bool:
    """`optimize` has nothing to compare if the outputs are empty, and takes NaN in them for a fault."""
    if re.search(r"dropout_p=0\.[1-9]", case.text):
        return False
    outputs = case.model.answer(case.given) or []
    if any(y.isnan().any() for y in outputs):
        case.given, case.fresh = ([np.asarray(abs(x)) for x in inputs] for inputs in (case.given, case.fresh))
        outputs = case.model.answer(case.given) or []
    return any(y.numel() for y in outputs) and not any(y.isnan().any() for y in outputs)


def scaled(inputs: Inputs, factor: Any) -> Inputs:
    return [np.asarray(x * factor, x.dtype) if x.dtype.kind == "f" else x for x in inputs]


def _drawn(name: str, seed: int) -> list[Any]:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    samples = OPERATORS[name].sample_inputs("cpu", torch.float32, set_seed=False)
    return list(itertools.islice(samples, _CONSIDERED))


def _leaves(sample: Any) -> list[Any]:
    return tree_leaves((sample.input, sample.args, sample.kwargs))


def _inputs(sample: Any) -> Inputs:
    return [x.detach().numpy().copy() for x in _leaves(sample) if torch.is_tensor(x)]


def _text(sample: Any) -> str:
    def short(x: Any) -> str:
        if isinstance(x, list | tuple):
            return f"({', '.join(map(short, x))})"
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" if torch.is_tensor(x) else repr(x)

    named = (f"{key}={short(x)}" for key, x in sample.kwargs.items())
    return ", ".join([*map(short, (sample.input, *sample.args)), *named])


def _form(sample: Any) -> str:
    """The arguments without their numbers."""
    return re.sub(r"\[.*?\]|\d[\d.e-]*", "", _text(sample))
