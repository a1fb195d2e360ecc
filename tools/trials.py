"""Does an OK hold beyond the samples? Optimize small trained models, and judge each file on fresh data.

    python -m tools.trials 1000 100

runs the seeds 1000 to 1099. Each model gets 50 to 300 samples and the default settings. Its file is then
compared with it on 2,000 other samples, in plain ONNX Runtime and with measures that share no code with
nnexport. The exit status is 1 if any result was FAILED, or OK and over the budget.
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

import nnexport
from tools.trial_models import trained

_FRESH = 2000
_NOISE = 1e-5  # a float export's error, which the report counts as none


class TrialResult(NamedTuple):
    verdict: str  # OK, FAILED or WRONG
    holds: bool  # the reported interval holds the error on fresh data
    rounded: bool
    integer: bool  # some layer computes in int8
    speedup: float
    line: str


def run_trial(seed: int, skip: list[str]) -> TrialResult:
    import onnxruntime  # after nnexport, which switches its usage data off

    kind, (model, draw, classifies) = trained(seed)
    given, fresh = draw(int(torch.randint(50, 301, ())))[0], draw(_FRESH)[0]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        result = nnexport.optimize(
            model, data=given, out=Path(folder, "out"), skip=skip, threads=torch.get_num_threads()
        )
        session = onnxruntime.InferenceSession(result.path / "model.onnx")
    with torch.no_grad():
        expected = torch.cat([model(x) for x in fresh.split(50)]).double()
    actual = torch.cat(
        [torch.tensor(session.run(None, {"input": x.numpy()})[0]) for x in fresh.split(50)]
    ).double()

    error = float((actual - expected).norm() / expected.norm())
    against_deviation = float((actual - expected).norm() / (expected - expected.mean(0)).norm())
    log_p, log_q = (y.flatten(0, -2).log_softmax(-1) for y in (expected, actual))
    kl = float(F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)) if classifies else 0.0
    report, settings = result.report, result.report.settings
    is_right = max(error, against_deviation) <= settings.max_drift and kl <= (settings.max_kl or 0)
    verdict = "FAILED" if not report.ok else "OK" if is_right else "WRONG"
    claim = report.outputs[0].parts[0]
    holds = claim.low - _NOISE <= error <= (claim.high or 0) + _NOISE
    forms = sorted({layer.lowering for layer in report.layers if layer.lowering})
    speedup = report.speed.speedup if report.speed else 1.0
    line = (
        f"{seed:5} {kind:23} {len(given):3} samples  {verdict:6} error {error:.4f} "
        f"{'in' if holds else 'NOT in'} {claim.low:.4f} to {claim.high or 0:.4f}  KL {kl:.4f}  "
        f"{speedup:.2f}x  {', '.join(forms) or 'fp32'}"
    )
    return TrialResult(verdict, holds, bool(forms), bool(set(forms) - {"weight-only"}), speedup, line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many seeds")
    parser.add_argument("--skip", action="append", default=[], help="as for optimize, such as tune_speed")
    options, results = parser.parse_args(), []
    for seed in range(options.first, options.first + options.count):
        results.append(run_trial(seed, options.skip))
        print(results[-1].line, flush=True)
    verdicts, rounded = [x.verdict for x in results], [x for x in results if x.rounded]
    integer = [x for x in results if x.integer]
    print(f"{len(results)} models: {verdicts.count('WRONG')} wrong OKs, {verdicts.count('FAILED')} FAILED.")
    held, slower = sum(x.holds for x in rounded), sum(x.speedup < 1 for x in integer)
    print(f"{len(rounded)} kept int8 weights, and the interval held in {held} of those.")
    print(f"{len(integer)} kept int8 arithmetic, and {slower} of those were slower than the stock export.")
    raise SystemExit(set(verdicts) != {"OK"})


if __name__ == "__main__":
    main()
