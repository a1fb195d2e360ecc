import pytest
import torch
from torch import nn

from nnexport.verdict.scores import find_scores
from tests.support import Net, captured

CASES = {
    "linear": (lambda m, x: m.fc(x) / 2, (2, False)),
    "moved": (lambda m, x: m.fc(x).transpose(1, 2), (1, False)),
    "softmax": (lambda m, x: m.fc(x).softmax(-1), (2, True)),
    "log_softmax": (lambda m, x: m.conv(x).log_softmax(1), (1, False)),
    "pooled convolution": (lambda m, x: m.conv(x).mean(-1), (1, False)),
    "named": (lambda m, x: {"logits": m.conv(x)}, (1, False)),
    "named embedding": (lambda m, x: {"embedding": m.fc(x)}, (None, False)),
    "activation": (lambda m, x: m.fc(x).tanh(), (None, False)),
    "picture": (lambda m, x: m.conv(x), (None, False)),
}


@pytest.mark.parametrize("case", CASES)
def test_which_outputs_are_scores(case):
    function, expected = CASES[case]
    graph = captured(Net(function, fc=nn.Linear(4, 7), conv=nn.Conv1d(3, 5, 1)), x=torch.randn(2, 3, 4))
    (found,) = find_scores(graph, forced=False).values()
    assert (found.axis, found.probabilities) == expected
    (forced,) = find_scores(graph, forced=True).values()
    assert forced.axis is not None


def test_the_samples_of_a_batch_are_no_classes():
    def similarities(m, x):
        return {"logits_per_sample": m.fc(x), "logits_per_class": m.fc(x).t(), "scores": m.fc(x).sum(1)}

    found = find_scores(captured(Net(similarities, fc=nn.Linear(4, 7)), x=torch.randn(3, 4)), forced=True)
    assert [scores.axis for scores in found.values()] == [1, None, None]
