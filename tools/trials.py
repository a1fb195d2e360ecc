"""Does an OK hold beyond the samples? Optimize small trained models, and judge each file on fresh data.

    python -m tools.trials 1000 100

runs the seeds 1000 to 1099. Each model gets 50 to 300 samples and the default settings; two in three are
told their task. Its file is then compared with it on 2,000 other samples, in plain ONNX Runtime and with
measures that share no code with nnexport. The exit status is 1 if any result was FAILED, or OK and wrong:
over the budget, or with too many other answers.
"""

import argparse
import tempfile
import warnings
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import nnexport
from tools.trial_models import trained

_FRESH = 2000
_NOISE = 1e-5  # a float export's error, which the report counts as none
_LEAST_AGREEMENT = {"classify": 0.95, "segment": 0.9, "tag": 0.9, "embed": 0.8}


class TrialResult(NamedTuple):
    verdict: str  # OK, FAILED or WRONG
    holds: bool  # the reported interval holds the error on fresh data
    agreement_holds: bool | None  # the same for the answers, if the report speaks of them
    rounded: bool
    integer: bool  # some layer computes in int8
    speedup: float
    line: str


def _agreement(task: str, expected: Tensor, actual: Tensor, among: int) -> float:
    """Classes lie along the last axis. Neighbours are sought in groups of `among` items."""
    if task == "embed":
        groups = (
            F.normalize(y)[: len(y) // among * among].unflatten(0, (-1, among)) for y in (expected, actual)
        )
        before, after = ((y @ y.mT).topk(11).indices[..., 1:] for y in groups)
        return float((before[..., None] == after[..., None, :]).any(-1).double().mean())
    before, after = expected.argmax(-1), actual.argmax(-1)
    if task == "segment":
        masks = [(before == n, after == n) for n in torch.cat([before, after]).unique()]
        return sum(float((a & b).sum() / (a | b).sum()) for a, b in masks) / len(masks)
    if task == "tag":
        left, right = _entities(before), _entities(after)
        return 2 * len(left & right) / (len(left) + len(right)) if left | right else 1.0
    return float((before == after).double().mean())


def _entities(tags: Tensor) -> set[tuple[int, ...]]:
    """Each run of one tag other than 0."""
    runs = (
        (n, run) for n, row in enumerate(tags.tolist()) for run in groupby(range(len(row)), row.__getitem__)
    )
    return {(n, tag, *places) for n, (tag, places) in runs if tag}


def _worst_kl(expected: Tensor, actual: Tensor, by_class: bool) -> float:
    log_p, log_q = (y.flatten(0, -2).log_softmax(-1) for y in (expected, actual))
    kl, best = F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1), log_p.argmax(1)
    return max(float(x.mean()) for x in [kl, *(kl[best == n] for n in best.unique() if by_class)])


def run_trial(seed: int, skip: list[str]) -> TrialResult:
    import onnxruntime  # after nnexport, which switches its usage data off

    kind, (model, draw, task, *_) = trained(seed)
    given, fresh = draw(int(torch.randint(50, 301, ())))[0], draw(_FRESH)[0]
    told = task if seed % 3 else None
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        result = nnexport.optimize(
            model,
            data=given,
            out=Path(folder, "out"),
            task=told,
            skip=skip,
            threads=torch.get_num_threads(),
            no_cache=True,
        )
        session = onnxruntime.InferenceSession(result.path / "model.onnx")
    with torch.no_grad():
        expected = torch.cat([model(x) for x in fresh.split(50)]).double()
    actual = torch.cat(
        [torch.tensor(session.run(None, {"input": x.numpy()})[0]) for x in fresh.split(50)]
    ).double()

    if task == "segment":
        expected, actual = expected.movedim(1, -1), actual.movedim(1, -1)

    report, settings, has_classes = result.report, result.report.settings, task not in ("regress", "embed")
    error = float((actual - expected).norm() / expected.norm())
    read, ours = (y - y.mean(-1, True) if has_classes else y for y in (expected, actual))
    against_deviation = float((ours - read).norm() / (read if has_classes else read - read.mean(0)).norm())
    kl = _worst_kl(expected, actual, by_class=task != "classify") if has_classes else 0.0
    answers = report.agreement
    agreement = _agreement(task, expected, actual, answers.samples if answers else 100)
    is_right = max(error, against_deviation) <= settings.max_drift and kl <= (settings.max_kl or 0)
    is_right &= agreement >= _LEAST_AGREEMENT.get(task, 0)
    verdict = "FAILED" if not report.ok else "OK" if is_right else "WRONG"
    claim = report.outputs[0].parts[0]
    holds = claim.low - _NOISE <= error <= (claim.high or 0) + _NOISE
    forms = sorted({layer.lowering for layer in report.layers if layer.lowering})
    speedup = report.speed.speedup if report.speed else 1.0
    agreement_holds = answers.low <= agreement <= answers.high if answers else None
    same = f"same {agreement:.3f} " * (task != "regress")
    if answers:
        same += f"{'in' if agreement_holds else 'NOT in'} {answers.low:.3f} to {answers.high:.3f} "
    line = (
        f"{seed:5} {kind:23} {told or '':8} {len(given):3} samples  {verdict:6} error {error:.4f} "
        f"{'in' if holds else 'NOT in'} {claim.low:.4f} to {claim.high or 0:.4f}  KL {kl:.4f}  {same} "
        f"{speedup:.2f}x  {', '.join(forms) or 'fp32'}"
    )
    is_integer = bool(set(forms) - {"weight-only"})
    return TrialResult(verdict, holds, agreement_holds, bool(forms), is_integer, speedup, line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many seeds")
    parser.add_argument("--skip", action="append", default=[], help="as for optimize, such as weigh_costs")
    options, results = parser.parse_args(), []
    for seed in range(options.first, options.first + options.count):
        results.append(run_trial(seed, options.skip))
        print(results[-1].line, flush=True)
    verdicts, rounded = [x.verdict for x in results], [x for x in results if x.rounded]
    integer = [x for x in results if x.integer]
    print(f"{len(results)} models: {verdicts.count('WRONG')} wrong OKs, {verdicts.count('FAILED')} FAILED.")
    held, slower = sum(x.holds for x in rounded), sum(x.speedup < 1 for x in integer)
    print(f"{len(rounded)} kept int8 weights, and the interval held in {held} of those.")
    claims = [x.agreement_holds for x in rounded if x.agreement_holds is not None]
    print(f"{len(claims)} of them report an agreement, and its interval held in {sum(claims)}.")
    print(f"{len(integer)} kept int8 arithmetic, and {slower} of those were slower than the stock export.")
    raise SystemExit(set(verdicts) != {"OK"})


if __name__ == "__main__":
    main()
