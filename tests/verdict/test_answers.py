"""Generated answers count against the budget where they part at a clear choice, and not at a near tie."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import nnexport
from nnexport import models
from nnexport.jobs.remeasure import drift
from nnexport.verdict.budget import Budget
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
    for shown in report.answers.examples:
        assert shown.prompt.split() == list(map(str, ids[int(shown.item.split()[1]), :4]))
    if not ok:
        with pytest.raises(AssertionError, match="generated answers"):
            nnexport.assert_within_budget(Counting(-margin).eval(), result.path, ids, threads=1)


def test_a_decoder_that_will_be_replaced_is_not_measured_to_the_end(tmp_path, monkeypatch):
    measure, found = Budget.measure, {}

    def under_other_limits(budget, run, samples, **options):
        """The verdict's own call, with a limit on KL that is so many times the figure."""
        if options.get("stage") and not found:
            samples = replace(samples, first_draw=8)
            kl = measure(budget, run, samples.first(8)).outputs[0].kl
            for times in (0.95, 1.03, 1.7):
                limited = replace(budget, max_kl=times * kl)
                drifts = (measure(limited, run, samples, provisional=x) for x in (True, False))
                found[times] = [(x.samples, bool(x.answers), limited.passes(x), x.figures) for x in drifts]
        return measure(budget, run, samples, **options)

    monkeypatch.setattr(Budget, "measure", under_other_limits)
    ids = np.random.default_rng(0).integers(20, size=(400, 8))
    model = models.TransformerLM(vocab_size=20, d_model=32, nhead=2, num_layers=1, max_length=16).eval()
    jobs.optimize(model, ids, tmp_path, generate=True, skip=jobs.ALL_INT8)

    for provisional, final in (found[0.95], found[1.03]):
        assert provisional[:3] == (8, False, False) and final[0] > 32 and final[1:3] == (True, False)
    provisional, final = found[1.7]  # it needs more samples, and gets them
    assert provisional == final and final[0] > 8 and final[2]
