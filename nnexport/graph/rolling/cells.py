"""Decide whether a step is exactly an LSTM, a GRU or an Elman cell, and collect its gates' weights."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from nnexport.graph.graph import Graph, shape
from nnexport.graph.rolling.detection import Loop
from nnexport.graph.rolling.polynomials import (
    Atom,
    Expansion,
    Polynomial,
    equals,
    matrix,
    plus,
    product,
    whole,
)


@dataclass
class Gate:
    """activation(sum of matrix @ input + bias + recurrent @ h + recurrent_bias)"""

    inputs: dict[Atom, Tensor]
    bias: Tensor
    recurrent: Tensor
    recurrent_bias: Tensor


@dataclass
class Cell:
    kind: str  # a key of `standard.GATES`, in whose order `gates` are
    states: list[fx.Node]  # h, then c
    gates: list[Gate]


def standard_cell(graph: Graph, loop: Loop) -> Cell | None:
    is_plain = all(shape(x) and isinstance(shape(x)[-1], int) for x in loop.initial)
    if not is_plain or len(loop.initial) > 2 or len({shape(x)[-1] for x in loop.initial}) != 1:
        return None
    expansion = Expansion(graph, loop)
    for states in itertools.permutations(loop.initial):
        atoms = [Atom("state", x, whole(x)) for x in states]
        updates = [expansion.of(loop.updated[x], whole(x)) for x in states]
        rule: Callable[..., Candidates] = _lstm if len(states) == 2 else _gru_or_rnn
        for kind, gates in rule(*atoms, *updates):
            found = [gate for gate in gates if gate is not None]
            if len(found) == len(gates) and _has_input_weights(found):
                return Cell(kind, list(states), found)
    return None


Candidates = Iterator[tuple[str, list[Gate | None]]]


def _lstm(h: Atom, c: Atom, new_h: Polynomial, new_c: Polynomial) -> Candidates:
    """c' = f c + i g   and   h' = o tanh(c')"""
    sigmoids = itertools.permutations(_atoms(new_c, "sigmoid"), 2)
    choices = itertools.product(
        sigmoids, _atoms(new_c, "tanh"), _atoms(new_h, "sigmoid"), _atoms(new_h, "tanh")
    )
    for (f, i), g, o, squashed in choices:
        update: dict[tuple[Atom, ...], int] = {(f, c): 1, (i, g): 1}
        is_lstm = (
            equals(new_c, update) and equals(squashed.inner, update) and equals(new_h, {(o, squashed): 1})
        )
        if is_lstm and o not in (f, i):
            yield "lstm", [_gate(atom.inner, (h,)) for atom in (i, o, f, g)]


def _gru_or_rnn(h: Atom, new_h: Polynomial) -> Candidates:
    """h' = (1 - z) n + z h   or   h' = n"""
    for n in _atoms(new_h, "tanh") + _atoms(new_h, "relu"):
        if equals(new_h, {(n,): 1}):
            yield f"rnn_{n.kind}", [_gate(n.inner, (h,))]
    for z, n in itertools.product(_atoms(new_h, "sigmoid"), _atoms(new_h, "tanh")):
        for kept, taken, sign in ((h, n, 1.0), (n, h, -1.0)):  # 1 - sigmoid(a) is sigmoid(-a)
            if equals(new_h, {(taken,): 1, (z, taken): -1, (z, kept): 1}):
                for kind, r, candidate in _resets(h, n.inner):
                    if r != z:
                        yield kind, [_gate(plus({}, z.inner, sign), (h,)), _gate(r.inner, (h,)), candidate]


def _resets(h: Atom, total: Polynomial) -> Iterator[tuple[str, Atom, Gate | None]]:
    """n = tanh(W x + U (r h))   or   n = tanh(W x + r (U h + b))"""
    for r in _atoms(total, "sigmoid"):
        yield "gru_reset_first", r, _gate(total, product(r, h))
        for factor in _atoms(total, "left") + _atoms(total, "right"):
            term, inner = product(r, factor), _gate(factor.inner, (h,))
            if inner and not inner.inputs and equals({term: total[term]} if term in total else {}, {term: 1}):
                gate = _gate({**total, term: inner.recurrent}, term)
                yield "gru", r, gate and Gate(gate.inputs, gate.bias, inner.recurrent, inner.bias)


def _atoms(polynomial: Polynomial, kind: str) -> list[Atom]:
    return list(dict.fromkeys(atom for term in polynomial for atom in term if atom.kind == kind))


def _gate(total: Polynomial, state: tuple[Atom, ...]) -> Gate | None:
    """`total` as a gate, if it is affine in the inputs and has a full matrix for `state`."""
    rest = dict(total)
    recurrent = rest.pop(state, None)
    if recurrent is None or recurrent.ndim != 2:
        return None
    zeros = torch.zeros(len(recurrent), dtype=torch.float64)
    bias = rest.pop((), zeros)
    if not all(len(term) == 1 and term[0].kind == "input" for term in rest):
        return None
    return Gate({term[0]: c for term, c in rest.items()}, bias, recurrent, zeros)


def _has_input_weights(gates: list[Gate]) -> bool:
    """Without, the standard operation would multiply every gate's input by a large identity matrix."""
    coefficients = [c for gate in gates for c in gate.inputs.values()]
    return bool(coefficients) and (len(gates) == 1 or any(c.ndim == 2 for c in coefficients))


def input_weight(cell: Cell) -> tuple[list[Atom], Tensor]:
    """The inputs, and the matrix by which all gates read their concatenation."""
    inputs = list(dict.fromkeys(atom for gate in cell.gates for atom in gate.inputs))

    def block(gate: Gate, atom: Atom) -> Tensor:
        absent = gate.bias.new_zeros(len(gate.bias), atom.span[1] - atom.span[0])
        return matrix(gate.inputs.get(atom, absent))

    return inputs, torch.cat([torch.cat([block(gate, atom) for atom in inputs], 1) for gate in cell.gates])
