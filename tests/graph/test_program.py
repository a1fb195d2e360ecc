"""An input counts as padding only if the model hides positions with it, whatever it is called."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.errors import InputError
from nnexport.graph.program import probe, returned_length
from nnexport.loading.data.samples import load_samples
from nnexport.loading.model import Source

LENGTH = 8  # as many as the features, so that no size gives the axis away
LENGTHS = torch.tensor([5, 8, 3, 6])
REAL = torch.arange(LENGTH) < LENGTHS[:, None]


def attend(x, real):
    return x + F.scaled_dot_product_attention(x, x, x, real[:, None])


def causal(x, real):
    return x + F.scaled_dot_product_attention(x, x, x, real[:, None] & torch.ones(8, 8).tril().bool())


def probed(function, marks, **options):
    class Model(nn.Module):
        def forward(self, x, marks):
            return function(x, marks)

    source = Source(Model().eval(), "model")
    samples = load_samples(source, {"x": torch.randn(4, LENGTH, LENGTH) / 2, "marks": marks})
    return probe(source, samples, **options), samples.stack(range(4))


def by_count(x, marks):
    return attend(x, torch.arange(LENGTH) < marks.sum(1, keepdim=True))


HIDING = {
    "1 is real": (lambda x, marks: attend(x, marks != 0), REAL.long()),
    "true is padding": (lambda x, marks: attend(x, ~marks), ~REAL),
    "added to the scores": (attend, torch.where(REAL, 0, -torch.inf)),
    "causal": (causal, REAL),
    "only its sum is read": (by_count, REAL.long()),
    "lengths": (lambda x, marks: attend(x, torch.arange(LENGTH) < marks[:, None]), LENGTHS),
}


@pytest.mark.parametrize("name", HIDING)
def test_the_padded_positions_are_known(name):
    program, batch = probed(*HIDING[name])
    np.testing.assert_array_equal(program.padded(batch, "output", (4, 8, 8)), ~REAL[..., None], strict=True)


def up_to(marks):
    return torch.arange(LENGTH) < marks[:, None]


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x, marks: causal(x, up_to(marks)), ["marks"]),
        (lambda x, marks: x.tanh() * up_to(marks)[..., None], ["marks"]),
        (lambda x, marks: x + up_to(marks)[..., None], []),
    ],
    ids=["causal", "each position alone", "a place where something changes"],
)
def test_lengths_where_the_last_position_reaches_no_other(function, names):
    assert [padding.name for padding in probed(function, LENGTHS)[0].padding] == names


def test_a_returned_length_counts_only_the_positions_that_it_fits():
    program, batch = probed(lambda x, n: {"y": x, "label": x.sum((1, 2)).long(), "left": n * 4}, LENGTHS)
    sample = {name: x[:1] for name, x in batch.items()}
    assert [returned_length(program.original, sample, n) for n in (32, 64)] == ["left", None]


def test_each_output_has_its_own_axes():
    def model(x, marks):
        y = attend(x, marks)
        return {"channels": y.mT, "time": y.transpose(0, 1), "pooled": y[:, 0]}

    program, _ = probed(model, REAL)
    assert program.padding[0].outputs == {"channels": (0, 2), "time": (1, 0)}


NOT_HIDING = {
    "segments": lambda x, marks: attend(x + marks[..., None], torch.ones_like(marks)),
    "segments in a causal model": lambda x, marks: causal(x + marks[..., None], torch.ones_like(marks)),
    "a feature of each position": lambda x, marks: x + marks[..., None],
    "a mask that one layer ignores": lambda x, marks: attend(x, marks) + x.mean(1, keepdim=True),
}


@pytest.mark.parametrize("name", NOT_HIDING)
def test_what_only_looks_like_a_mask_is_no_fact(name):
    program, batch = probed(NOT_HIDING[name], REAL)
    assert program.padded(batch, "output", (4, 8, 8)) is None
    with pytest.raises(InputError, match="zero_padding=True needs a mask"):
        probed(NOT_HIDING[name], REAL, zero_padding=True)


def test_outputs_are_zeroed_though_the_samples_hold_no_padding():
    program, batch = probed(lambda x, marks: attend(x, ~marks), torch.zeros(4, 8).bool(), zero_padding=True)
    y = program.original(batch | {"marks": ~REAL.numpy()})["output"]
    assert program.zeroed == 1
    np.testing.assert_array_equal(y.any(2), REAL)
