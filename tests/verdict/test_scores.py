from types import SimpleNamespace

import pytest
import torch
from torch import nn

from nnexport.graph.program import probe
from nnexport.loading.data.samples import load_samples
from nnexport.loading.data.split import Part
from nnexport.loading.model import load_model
from nnexport.results.records import Settings
from nnexport.verdict.budget import make_budget
from nnexport.verdict.outputs import Scores
from nnexport.verdict.scores import find_scores
from tests.support import Net, captured, captured_static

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


def scores_of(function, config=None):
    model = Net(function, fc=nn.Linear(4, 7), other=nn.Linear(4, 7), norm=nn.LayerNorm(7), config=config)
    (found,) = find_scores(captured_static(model, x=torch.randn(2, 4)), forced=False).values()
    return found


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.fc(x) + m.other(x),
        lambda m, x: (x[:, :1] - 1) * 1e9 + m.fc(x),
        lambda m, x: 30 * (m.fc(x) / 30).tanh(),
        lambda m, x: {"hidden": m.fc(x)},
        lambda m, x: {"logits": m.fc(x)},
    ],
)
def test_without_a_fact_a_softmax_may_follow_and_may_not(function):
    found = scores_of(function)
    assert found.kl_axis == 1 and not found.certain


@pytest.mark.parametrize(
    ("function", "config", "kl_axis", "certain"),
    [
        (lambda m, x: m.fc(x).log_softmax(1), None, 1, True),
        (lambda m, x: m.norm(m.fc(x)), None, None, False),
        (lambda m, x: {"logits": m.fc(x)}, {"problem_type": "single_label_classification"}, 1, True),
        (lambda m, x: {"logits": m.fc(x)}, {"problem_type": "multi_label_classification"}, None, False),
        (lambda m, x: {"logits": m.fc(x)}, {"problem_type": None, "vocab_size": 7}, 1, True),
        (lambda m, x: {"logits": m.fc(x)}, {"problem_type": None}, 1, False),
    ],
)
def test_the_graph_and_the_configuration_give_facts(function, config, kl_axis, certain):
    found = scores_of(function, config and SimpleNamespace(**config))
    assert (found.kl_axis, found.certain) == (kl_axis, certain)


def test_class_labels_are_the_users_word_that_a_softmax_follows():
    source, x = load_model(nn.Linear(4, 7)), torch.randn(20, 4)
    for data, certain in ((x, False), ({"input": x, "labels": torch.arange(20) % 7}, True)):
        samples = load_samples(source, data)
        guessed, part = {"output": Scores("", 1, kl_axis=1)}, Part(samples, range(20))
        assert (
            make_budget(Settings(), probe(source, samples), guessed, [], part).scores["output"].certain
            == certain
        )
