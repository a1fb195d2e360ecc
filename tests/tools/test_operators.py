"""A seeded part of torch's table of operators, and that the tool can fail."""

import random
import re

import pytest
import torch

from nnexport.export import not_finite, rules
from tools.operator_cases import OPERATORS
from tools.operators import check_operator, summary

pytestmark = pytest.mark.slow

# One of each kind that needs a rewrite of ours, and some of all the others by chance.
REWRITTEN = [
    *(
        "amax",
        "median",
        "cumprod",
        "searchsorted",
        "cov",
        "put",
        "unique_consecutive",
        "fft.irfftn",
        "linalg.inv",
    ),
    *(
        f"nn.functional.{name}"
        for name in ("adaptive_max_pool2d", "avg_pool2d", "batch_norm", "pad.replicate_negative")
    ),
]
DRAWN = random.Random(0).sample(sorted(set(OPERATORS) - set(REWRITTEN)), 30)


@pytest.mark.parametrize("name", [*REWRITTEN, *DRAWN])
def test_an_operator_is_right_or_is_refused_in_the_manual(name, request):
    row, limits = check_operator(name, samples=2), (request.config.rootpath / "docs/limits.md").read_text()
    function = re.sub(r"^(nn.functional|linalg)\.", "", name).partition(".")[0].removesuffix("_ex")
    allowed = ["right", "refused"] if f"`{function}`" in limits.partition("## Operators")[2] else ["right"]
    assert [outcome for outcome in row.outcomes if outcome.verdict not in allowed] == []
    assert row.outcomes or name not in REWRITTEN


def test_a_file_that_is_wrong_only_on_other_values_is_found(monkeypatch):
    monkeypatch.delitem(not_finite._REWRITES, "ReduceMax")
    monkeypatch.setitem(rules._OURS, torch.ops.aten.signbit.default, lambda x: x < 0)
    rows = [check_operator(name, 2, ["fixed"]) for name in ("amax", "signbit", "abs")]
    assert [(row.worst.verdict, row.worst.reason) for row in rows[:2]] == [
        ("WRONG", "on nan"),
        ("WRONG", "on ties"),
    ]
    assert summary(rows).startswith("1 of 3 operators are right")
