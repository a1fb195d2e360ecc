"""How figures and findings are put into words, alike in the terminal and on the page."""

import json
import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from nnexport import keywords
from nnexport.compare.bounds import WHOLE
from nnexport.formatting import count, duration, figure, file_size, share
from nnexport.report.mixes import measured_mixes
from nnexport.results.records import (
    Agreement,
    Figure,
    Input,
    Layer,
    Metric,
    Output,
    Record,
    Report,
    Size,
    Speed,
    Suggestion,
    TaskScore,
)
from nnexport.tasks import METRICS
from nnexport.verdict.rule import amount, place, severity, urgency

_LOADING_FLAGS = ("--data", "--code", "--args", "--weights", "--preprocess", "--metric", "--task")
_MESSAGES = {"problems", "doubts", "warnings", "notes", "detail", "fixed"}  # the fields that hold them
_MESSAGES |= {"reason", "precision_reason", "scores_reason"}
_SLOWER, _SMALL_GAIN, _CLEAR_GAIN = 0.95, 1.1, 1.15  # speed-ups
_MOST_OVER = 5  # times the budget; a mix that drifts more is not advised
_FEW_HELD_OUT, _ENOUGH_SAMPLES = 16, 100  # with fewer, drift moves a lot with the choice of samples
_MUCH = 0.1
_KEPT_IN_FLOAT = {
    "budget": "is float to hold the budget",
    "samples": "is float: the samples fix no range",
    "size": "is in layers too small to gain",
    "timing": "is float: int8 was slower here",
}


def arguments(report: Report, flags: Sequence[str]) -> str:
    """Flags, each with its value, as the report's reader can paste them."""
    return keywords.arguments(flags, report.from_python)


def for_the_caller(report: Report) -> Report:
    """With its messages as whoever called us reads them."""

    def respelled(value: Any, is_message: bool) -> Any:
        if isinstance(value, Record):
            return value.model_copy(update={name: respelled(x, name in _MESSAGES) for name, x in value})
        if isinstance(value, list):
            return [respelled(x, is_message) for x in value]
        if is_message and isinstance(value, dict):
            return {key: respelled(x, is_message) for key, x in value.items()}
        return keywords.respelled(value) if is_message and isinstance(value, str) else value

    if not keywords.FROM_PYTHON.get():
        return report.model_copy(update={"from_python": False})
    return respelled(report, False).model_copy(update={"from_python": True})


def gpu_check(report: Report, folder: str | Path | None = None) -> str:
    """What measures a simulated result on a GPU. Words in capitals stand for what was a Python object."""
    words = report.command or ["nnexport", "optimize", "MODEL"]
    given = dict(pairwise(words[3:]))
    folder = str(folder or given.get("-o", f"{report.model}.nnexport"))
    if report.from_python:
        return f"nnexport.assert_within_budget(model, {json.dumps(folder, ensure_ascii=False)}, data)"
    loading = {"--data": "DATA"} | {flag: given[flag] for flag in _LOADING_FLAGS if flag in given}
    rest = [word for pair in loading.items() for word in pair]
    rest += ["--trust-pickle"] * ("--trust-pickle" in words)
    return shlex.join(["nnexport", "drift", words[2], folder, *rest])


def shapes(sizes: Mapping[str, Sequence[int]]) -> str:
    return " ".join(f"{name}={','.join(map(str, shape))}" for name, shape in sizes.items())


def speed_gain(speed: Speed) -> str:
    """From the two times, since the first release stored another ratio beside them."""
    return _gain(speed.fp32_ms / max(speed.result_ms, 1e-9), "faster", "slower", "same speed")


def speed_headline(report: Report, speed: Speed) -> str:
    return speed_gain(speed) + " for one decoding step" * bool(report.generation)


def speed_setting(report: Report, speed: Speed) -> str:
    return count(report.settings.threads, "thread") + f", {shapes(speed.shapes)}" * (not report.generation)


def engine_size(report: Report) -> list[str]:
    size = report.gpu.engine.bytes if report.gpu and report.gpu.engine else None
    return [] if size is None else [f"that is model.onnx; the engine beside it has {file_size(size)}"]


def float_branch(report: Report) -> list[str]:
    if (outside := report.data.float_branch) is None:
        return []
    return [f"{share(outside)} of held-out samples lie outside int8's ranges and run in float"]


def speed_spread(speed: Speed) -> list[str]:
    """One line, or none for a report that did not store it."""
    if speed.low is None or speed.high is None:
        return []
    low, high = (speed.low, speed.high) if speed.speedup >= 1 else (1 / speed.high, 1 / speed.low)
    return [f"{low:.2f}x to {high:.2f}x in most rounds" + "; the machine was busy" * speed.noisy]


def is_slower(report: Report) -> bool:
    return report.speed is not None and report.speed.speedup < _SLOWER


def gains_little(report: Report) -> bool:
    return report.speed is not None and report.speed.speedup < _SMALL_GAIN


def held_back(report: Report) -> list[str]:
    """What costs speed, if the result is slow or could be clearly faster."""
    is_disappointing = is_slower(report) or (gains_little(report) and report.settings.precision != "fp32")
    if not (report.ok and (report.suggestion or is_disappointing)):
        return []
    return arithmetic(report) + float_branch(report) * ((report.data.float_branch or 0) >= _MUCH)


def mix_speed(time: float) -> str:
    """From a mix's time as a multiple of the result's."""
    if round(time, 2) == 1:
        return "about as fast"
    return f"about {1 / time:.2f}x as fast" if time < 1 else f"about {time:.2f}x as slow"


def size_gain(size: Size) -> str:
    return _gain(size.fp32_bytes / max(size.result_bytes, 1), "smaller", "larger", "same size")


def _gain(ratio: float, better: str, worse: str, same: str) -> str:
    if round(ratio, 2) == 1:
        return same
    return f"{ratio:.2f}x {better}" if ratio > 1 else f"{1 / ratio:.2f}x {worse}"


def verdict(report: Report) -> str:
    if not report.ok:
        return "FAILED"
    if report.doubts:
        return "UNSURE"
    return "UNCHECKED" if report.data.synthetic else "SIMULATED" if report.simulated else "OK"


def labels(report: Report) -> list[str]:
    """What limits the meaning of every drift figure."""
    applies = {"simulated": report.simulated, "synthetic data": report.data.synthetic}
    return [label for label, holds in applies.items() if holds]


def evidence(report: Report) -> str:
    kind = "synthetic" if report.data.synthetic else "held-out"
    return count(report.data.held_out, f"{kind} sample") + (", simulated on CPU" if report.simulated else "")


def few_samples(report: Report) -> list[str]:
    """One line if the verdict rests on few samples because few were given."""
    data = report.data
    given = data.distinct or data.total
    if data.synthetic or data.held_out >= _FEW_HELD_OUT or given >= _ENOUGH_SAMPLES:
        return []
    yours = count(given, "distinct sample" if given < data.total else "sample")
    if data.held_out >= given:
        return [f"Drift was judged on only {yours}. Give a hundred or more."]
    verb = "was" if data.held_out == 1 else "were"
    return [f"{data.held_out} of your {yours} {verb} held out. Give a hundred or more in all."]


def engine(report: Report) -> str | None:
    """What was built for a GPU, and whether it has run."""
    if report.gpu is None:
        return None
    if (built := report.gpu.engine) is None:
        return "not built: that needs tensorrt and a GPU, or tensorrt-rtx"
    place = f"on {built.device}" if built.device else "without a GPU"
    return f"built by {built.library} {built.version} {place}" + (", not run" if report.simulated else "")


def profile(report: Report) -> str:
    """In the spelling of --shape-range."""
    ranges = report.gpu.profile if report.gpu else {}
    return " ".join(f"{name}={':'.join(map(str, sizes))}" for name, sizes in ranges.items())


def is_scores(output: Output) -> bool:
    return output.class_axis is not None or output.kl is not None


def judges_kl(report: Report) -> bool:
    held = (is_scores(y) or any(x.metric == "KL" for x in y.parts) for y in report.outputs)
    return any(held) and report.settings.max_kl is not None


def budget(report: Report) -> str:
    settings = report.settings
    loss = "" if settings.max_loss is None else f", loss {settings.max_loss:g}"
    return f"error {settings.max_drift:g}" + (f", KL {settings.max_kl:g}" if judges_kl(report) else "") + loss


def judged_parts(report: Report, output: Output) -> list[Figure]:
    """The first release stored no parts, and judged the whole."""
    if output.parts:
        return output.parts
    whole = partial(Figure, part=WHOLE, limit=report.settings.max_drift)
    if output.mismatch is not None:
        return [whole(metric="mismatch", value=output.mismatch)]
    items = [whole(metric="error", value=output.error)]
    if is_scores(output) and report.settings.max_kl is not None:
        items.append(whole(metric="KL", value=output.kl, limit=report.settings.max_kl))
    return items


def budget_items(report: Report, output: Output) -> list[Figure]:
    """The worst part by each metric, beginning with the one that decides."""
    worst = {x.metric: x for x in sorted(judged_parts(report, output), key=urgency)}
    return sorted(worst.values(), key=urgency, reverse=True)


def with_bound(item: Figure) -> str:
    """Such as "0.043 (up to 0.051)"."""
    is_wider = item.high is not None and amount(item, item.high) != amount(item, item.value)
    return amount(item, item.value) + f" (up to {amount(item, item.high)})" * is_wider


def whole_figure(output: Output, metric: Metric, value: float | None) -> str:
    """With its upper bound, if the budget judged it."""
    same = (x for x in output.parts if (x.part, x.metric, figure(x.value)) == (WHOLE, metric, figure(value)))
    return next(map(with_bound, same), figure(value))


def worst_part(report: Report, output: Output) -> Figure:
    return max(judged_parts(report, output), key=urgency)


def budget_used(report: Report, output: Output) -> float:
    """Above 1, the output is over its budget, or too near it for these samples to tell."""
    _, used = urgency(worst_part(report, output))
    return min(used, 1.0) if report.ok and output.parts else used


def worst_outputs(report: Report) -> list[Output]:
    return sorted(report.outputs, key=lambda output: urgency(worst_part(report, output)), reverse=True)


def of_budget(item: Figure) -> str:
    """Such as "error 0.043 (up to 0.051) of a budget of 0.1"."""
    what = f"{with_bound(item)} differ," if item.metric == "mismatch" else f"{item.metric} {with_bound(item)}"
    return f"{what} of a budget of {amount(item, item.limit)}"


def basis(report: Report, output: Output) -> str:
    """Where the figure that decides was found, and on which samples."""
    where = [place(worst_part(report, output)).strip(), f"on {evidence(report)}{_ties(output)}"]
    return ", ".join(filter(None, where))


def output_drift(output: Output) -> str:
    if output.error is None and output.parts and all(x.value is not None for x in output.parts):
        return "its length differs, so it was matched as a set"
    if output.mismatch is not None:
        return f"{share(output.mismatch)} of elements differ" + _ties(output)
    parts = [f"error {figure(output.error)}"]
    if is_scores(output):
        parts.append(f"KL {figure(output.kl)}")
    if output.top1_agreement is not None and not output.logits:  # a task has its own agreement
        parts.append(f"top-1 agrees {share(output.top1_agreement)}")
    return ", ".join(parts) + _ties(output)


def _ties(output: Output) -> str:
    return f"; {share(output.tied)} follow near ties" if output.tied else ""


def reused(report: Report) -> list[str]:
    """One line if anything came from the cache."""
    return ["reused work from an earlier run on this model and data"] * bool(report.reused)


def size_range(report: Report) -> list[str]:
    """One line, or none if the file takes every size."""
    conditions = " and ".join(report.size_conditions)
    return [f"only for {conditions}; other sizes fail"] if conditions else []


def agreements(report: Report) -> list[Agreement]:
    return [*filter(None, [report.agreement]), *report.other_agreements]


def agreement(report: Report, found: Agreement) -> str:
    outputs = f"{', '.join(found.outputs)}: " * bool(report.other_agreements)
    return outputs + "with the earlier tokens given, " * bool(report.answers) + found.summary


def no_task(report: Report) -> list[str]:
    """One line if nothing is known of any output."""
    is_unknown = any(x.task == "unknown" for x in report.tasks or ()) and not report.agreement
    flag = "task=" if report.from_python else "--task"
    return [f"not compared, since no task is known. {flag} says what the model is for."] * is_unknown


def purpose(report: Report, output: Output) -> str:
    """How an output was judged, and why."""
    task = next((x.task for x in reversed(report.tasks or ()) if output.name in x.outputs), None)
    if task == "unknown":
        return "No task is known, so this output was judged as numbers and as class scores."
    as_scores = "Judged as class scores" if is_scores(output) and not task else "Judged as numbers"
    how = as_scores if task in (None, "features") else f"Task {task}"
    return f"{how}: {output.scores_reason}" if output.scores_reason else ""


def arithmetic(report: Report) -> list[str]:
    """One line: the share in int8, the cause that keeps most in float, and what was never a candidate."""
    if (found := report.arithmetic) is None:
        return []
    causes = dict(_KEPT_IN_FLOAT)
    if report.suggestion and report.suggestion.cause == "samples" and report.data.calibration:
        causes["budget"] = "is float for lack of samples"
    shares = [(getattr(found, name), text) for name, text in causes.items()]
    rest = 1 - found.int8 - sum(part for part, _ in shares)
    formless = "has no int8 form (attention, for example, has none)"
    if report.settings.keep_float or report.state:
        formless = "is kept in float or has no int8 form"
    large = [f"{part:.0%} {text}" for part, text in (max(shares), (rest, formless)) if part >= _MUCH]
    return ["; ".join([f"{found.int8:.0%} of the arithmetic is int8", *large])]


def faster_change(report: Report) -> Suggestion | None:
    """The suggestion or, if the result gains little, the most exact measured mix that would clearly gain."""
    if report.suggestion or not (report.ok and gains_little(report)) or is_slower(report):
        return report.suggestion
    for trial, flags in reversed(measured_mixes(report)):
        gain = 1 / (trial.time or 1)
        if flags and gain >= _CLEAR_GAIN and severity(trial.budget_used) <= _MOST_OVER:
            return Suggestion(cause="budget", flags=flags, speedup=gain)
    return None


def faster(report: Report) -> list[str]:
    """One line: the change that would buy speed."""
    if (found := faster_change(report) if report.advice else report.suggestion) is None:
        return []
    flags, gain = arguments(report, found.flags), f"{_how_much(found)} with"
    match found.cause:
        case "task":
            return [f"{gain} {flags}, if that is the model's task"]
        case "samples":
            return [f"{gain} {found.samples:,} real samples"]
    return [f"{gain} {flags}, a wider budget"]


def suggestion(found: Suggestion) -> str:
    """The same as a sentence, for the advice that holds the flags."""
    match found.cause:
        case "task":
            names = " and ".join(dict.fromkeys(name.rpartition("=")[2] for name in found.flags[1::2]))
            return f"If the task is to {names}, saying so makes it {_how_much(found)}."
        case "samples":
            return f"Give {found.samples:,} real samples, which would make it {_how_much(found)}."
    return f"If your task allows more drift, a wider budget should make it {_how_much(found)}."


def _how_much(found: Suggestion) -> str:
    return f"{'up to' if found.at_most else 'about'} {found.speedup:.1f}x as fast"


def task_evidence(score: TaskScore) -> str:
    unit = "%" if METRICS.get(score.metric) == "loss" else " points"
    loss, low, high = (
        "NaN" if x is None else f"{round(x, 2) + 0:g}" for x in (score.loss, score.low, score.high)
    )
    changed = (
        "" if score.changed is None else f"; {score.changed:,} of {count(score.answers, 'answer')} changed"
    )
    return f"loss {loss}{unit} (95%: {low} to {high}){changed}"


def fixed_axes(entry: Input) -> str:
    """Such as "axis 1 fixed; axes 2, 3 fixed: the model flattens them"."""
    by_reason: dict[str, list[str]] = {}
    for axis, size in enumerate(entry.shape):
        if isinstance(size, int):
            by_reason.setdefault(entry.fixed.get(axis, ""), []).append(str(axis))
    return "; ".join(
        f"{'axis' if len(axes) == 1 else 'axes'} {', '.join(axes)} fixed" + (f": {reason}" if reason else "")
        for reason, axes in by_reason.items()
    )


def absorbed_layers(report: Report) -> dict[str, list[Layer]]:
    """For each measured layer's label, the layers that its figures cover too, in execution order."""
    by_call = {(layer.name, layer.call): layer for layer in report.layers}
    covered: dict[str, list[Layer]] = {}
    for layer in report.layers:
        host, seen = layer, set()
        while host.status == "absorbed" and host.label not in seen:  # its host may be absorbed in turn
            seen.add(host.label)
            host = by_call.get((host.into or "", host.into_call), host)
        if host is not layer:
            covered.setdefault(host.label, []).append(layer)
    return covered


def title(layer: Layer, absorbed: Sequence[Layer]) -> str:
    """Such as "block.conv1 + bn1": a sibling's shared path is written once, except before an index."""
    names = [other.label for other in (*absorbed, layer)]
    if len(names) > 3:
        return f"{layer.label} + {len(absorbed)} absorbed"
    parent = names[0][: names[0].rfind(".") + 1]
    if any(name.removeprefix(parent)[:1].isdigit() for name in names[1:]):
        parent = ""
    return " + ".join([names[0], *(name.removeprefix(parent) for name in names[1:])])


def remarks(layer: Layer) -> str:
    """Why a layer has no figures of its own, any caveat on them, and why it has its precision."""
    status = "unmeasured" if layer.status == "unmeasured" else None
    if layer.status == "absorbed":
        host = layer.model_copy(update={"name": layer.into, "call": layer.into_call})
        status = f"absorbed into {host.label}"
    return "; ".join(filter(None, [": ".join(filter(None, [status, layer.reason])), layer.precision_reason]))


@dataclass
class PassTally:
    applied: int = 0
    refusals: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        refused = self.refusals.total()
        return f"{self.applied:,} applied" + (f", {refused:,} refused" if refused else "")


def pass_tallies(report: Report) -> dict[str, PassTally]:
    tallies: dict[str, PassTally] = {}
    for outcome in report.passes:
        tally = tallies.setdefault(outcome.name, PassTally())
        if outcome.applied:
            tally.applied += 1
        else:
            tally.refusals[outcome.reason] += 1
    return tallies


def generation(report: Report) -> list[str]:
    """How fast a result with a cache decodes, and how far that cache was compared with `forward`."""
    if (found := report.generation) is None:
        return []
    context = "any length" if found.context is None else f"up to {found.context:,} tokens"
    return [
        f"{found.tokens_per_second:,.0f} tokens a second; the first takes {duration(found.first_token_ms)}, "
        f"after a prompt of {found.timed_prompt}",
        f"{context}; in fp32 the cache matches forward over {found.proven_length:,}",
    ]


def answers(report: Report) -> list[str]:
    if (found := report.answers) is None:
        return []
    equal = (
        f"{found.equal} of {found.prompts} answers equal the original's (up to {found.tokens} tokens each)"
    )
    if found.equal == found.prompts:
        return [equal]
    usual, worst = _less_likely(found.usual_gap), _less_likely(found.largest_gap)
    spread = f" (the median; {worst} at worst)" * (usual != worst)
    return [equal, f"at the first difference, {token_gap(found.usual_gap)}{spread}"]


def token_gap(gap: float | None) -> str:
    return f"the original rates the result's token {_less_likely(gap)} less likely than its own"


def _less_likely(gap: float | None) -> str:
    return share(-math.expm1(-severity(gap)))
