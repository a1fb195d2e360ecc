"""Generated answers count against the budget where they part at a clear choice, and not at a near tie."""

import numpy as np
import pytest
import torch
from torch import nn

import nnexport
from nnexport.jobs.remeasure import drift
from tests import jobs

TOKENS = 400


class Counting(nn.Module):
    """It counts upwards. After the token 0 it prefers 1 to 2 by `margin`, and no sample holds a 0."""

    def __init__(self, margin):
        super().__init__()
        torch.manual_seed(0)
        table = 9 * torch.eye(TOKENS).roll(1, 1)
        table[TOKENS // 2 :] = table[-1]  # from here on, it starts again at 0
        table[0, 2] = 9 - margin
        self.table = nn.Embedding.from_pretrained(table)
        self.rnn = nn.RNN(TOKENS, 1, batch_first=True)

    def forward(self, ids):
        return (x := self.table(ids)) + 1e-3 * self.rnn(x)[0]


@pytest.mark.parametrize(("margin", "ok"), [(0.01, True), (2.0, False)])
def test_a_token_that_flips_only_in_free_generation(margin, ok, tmp_path):
    ids = np.random.default_rng(0).integers(TOKENS // 2, TOKENS, (32, 8))
    result = jobs.optimize(Counting(margin).eval(), ids, tmp_path, generate=True, precision="fp32")
    assert result.report.answers.equal == result.report.answers.prompts == 16

    report = drift(Counting(-margin).eval(), result.path, data=ids, threads=1)

    assert report.outputs[0].error < 1e-5 and report.ok == ok
    assert report.answers.equal == 0 and report.answers.largest_gap == pytest.approx(margin, rel=0.01)
    pair = report.answers.examples[0]
    assert (pair.shared, pair.reference[:4], pair.result[:4]) == (" 0", " 2 3", " 1 2")
    if not ok:
        with pytest.raises(AssertionError, match="generated answers"):
            nnexport.assert_within_budget(Counting(-margin).eval(), result.path, ids, threads=1)
