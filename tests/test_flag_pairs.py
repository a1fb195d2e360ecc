"""Any two flags go together. A seeded plan covers every pair of their values in about a dozen runs."""

import random
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.runtimes.openvino import has_bf16
from tests.jobs import error, layers, optimize, run_plain
from tests.support import mostly_slow

FLAGS = {
    "target": ["cpu", "tensorrt", "openvino"],
    "precision": ["int8", "fp16", "fp32"],  # OpenVINO has bf16 in place of fp16
    "prune": [True, False],
    "zero_padding": [True, False],
    "keep_float": [(), ("mix",)],
    "output": [(), ("tokens", "later")],
    "state": [(), ("carried=later",)],
    "min_runtime": [None, "1.29"],  # the oldest with fp16 kernels
    "max_kl": ["auto", "off"],
    "skip": [("weigh_costs", "tune_speed"), ("tune_speed", "merge_linears", "fuse_kernels")],
}


def covering_plan():
    """Again and again, of some random settings, the one that has most pairs that are still missing."""
    draw, plan = random.Random(0), []
    values = [(name, value) for name, options in FLAGS.items() for value in options]
    missing = {pair for pair in combinations(values, 2) if pair[0][0] != pair[1][0]}
    while missing:
        tried = ({name: draw.choice(options) for name, options in FLAGS.items()} for _ in range(100))
        plan.append(max(tried, key=lambda row: len(missing.intersection(combinations(row.items(), 2)))))
        missing -= set(combinations(plan[-1].items(), 2))
    return plan


PLAN = covering_plan()


class Everything(nn.Module):
    """What the flags act on: idle neurons, padding, a state, and an operator that a target rewrites."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 256), nn.Linear(256, 64)
        self.query, self.key, self.mix = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.down.weight.data[:, 64:] *= 1e-3

    def forward(self, x, mask, carried):
        h = self.norm(x)
        x = (
            x
            + F.scaled_dot_product_attention(
                *(y[:, None] for y in (self.query(h), self.key(h), h)), mask[:, None, None]
            )[:, 0]
        )
        tokens = self.down(F.gelu(self.up(self.norm(x))))
        later = self.mix(tokens[:, 0] + carried / 2).tanh()
        grid = later.reshape(-1, 4, 8, 2)
        seen = F.grid_sample(x[:, 0].reshape(-1, 1, 8, 8), grid, align_corners=False)
        return {"tokens": tokens, "later": later, "seen": seen.flatten(1)}


def drawn(count):
    mask = torch.arange(6) < torch.randint(2, 7, (count, 1))
    return {"x": torch.randn(count, 6, 64), "mask": mask, "carried": torch.randn(count, 64) / 3}


def test_the_plan_has_every_pair():
    for a, b in combinations(FLAGS, 2):
        assert len({(row[a], row[b]) for row in PLAN}) == len(FLAGS[a]) * len(FLAGS[b])


@pytest.mark.parametrize("number", mostly_slow(range(len(PLAN)), [0]))
def test_the_file_is_right(number, tmp_path):
    flags, model, fresh = PLAN[number], Everything().eval(), drawn(40)
    reached = flags["precision"]
    if (flags["target"], reached) == ("openvino", "fp16"):
        if not has_bf16():
            pytest.skip("this CPU has no bf16")
        flags = flags | {"precision": "bf16"}
        reached = "fp32" if flags["keep_float"] or flags["state"] else "bf16"
    result = optimize(model, drawn(200), tmp_path, **flags)
    report = result.report
    assert report.ok, (flags, report.problems)
    assert report.precision == reached and bool(report.state) == bool(flags["state"])
    assert any(entry.name == "prune" and entry.applied for entry in report.passes) == flags["prune"]
    assert layers(report)["mix"].precision == "fp32" or not flags["keep_float"]
    expected = {name: y for name, y in model(**fresh).items() if name in (flags["output"] or name)}
    if flags["zero_padding"]:
        expected["tokens"] = expected["tokens"] * fresh["mask"][..., None]
    limit = 0.1 if flags["precision"] == "int8" else 0.04 if flags["prune"] else 0.005
    for y, actual in zip(expected.values(), run_plain(result, **fresh), strict=True):
        assert error(y, actual) < limit, flags
