"""Choose the peer, and lay the benchmark's results out as Markdown."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnexport.runtimes.timing import ratio
from tools.peers import STOCK, CTranslate2

WITH_TASK = "nnexport-task"
OURS = {"nnexport": "cpu", WITH_TASK: "cpu", "nnexport-openvino": "openvino"}  # with their targets
AGAINST = "against"  # another result of ours, such as an earlier release's
PEER_RULE = (
    "The peer is the fastest other ONNX, OpenVINO or torch recipe at the smaller batch, fp32 included, whose "
    "accuracy is at most 2 points below PyTorch's, or whose perplexity is at most 2% above it."
)

# One workload's results: `reference`, `recipes` by name, and `rounds` by batch size and name.
Result = dict[str, Any]


def peers(result: Result) -> dict[str, str | None]:
    """The peer by `PEER_RULE`; and whatever their accuracy, the fastest other recipe and ONNX Runtime's."""
    size = min(result["rounds"], default=1)
    others = set(result["rounds"].get(size, ())) - {*OURS, AGAINST, CTranslate2.name}
    ranked = sorted(others, key=lambda name: _speedup(result, size, name, STOCK), reverse=True)
    fit = [name for name in ranked if _keeps_task(result["reference"], result["recipes"][name]["task"])]
    ort = (name for name in ranked if name.startswith("ort-"))
    return {"peer": next(iter(fit), None), "fastest": next(iter(ranked), None), "ort": next(ort, None)}


def _keeps_task(reference: dict[str, Any], value: float) -> bool:
    if reference["metric"] == "perplexity":
        return value <= 1.02 * reference["task"]
    return value >= reference["task"] - 2


def _speedup(result: Result, size: int, name: str, baseline: str) -> float:
    return ratio(np.array(result["rounds"][size][baseline]), np.array(result["rounds"][size][name]))


def markdown(name: str, result: Result) -> str:
    reference = result["reference"]
    title = (
        f"## {name}\n\n{reference['samples']} unseen samples; "
        f"PyTorch's {reference['metric']} is {reference['task']:.2f}."
    )
    header = ["Recipe", *(f"Batch {size}: ms (vs stock)" for size in result["rounds"])]
    header += ["MB", "KL", "Error", reference["metric"].capitalize(), "Build: wall s", "CPU s", "Peak GB"]
    parts = [title, _table(header, [_row(recipe, result) for recipe in result["recipes"]])]
    if result["rounds"]:
        parts.append(_verdict(result))
    parts += [_claims(ours, result) for ours in OURS if "claims" in result["recipes"].get(ours, {})]
    return "\n\n".join(parts) + "\n"


def _row(name: str, result: Result) -> list[str]:
    found = result["recipes"][name]
    speeds = [
        f"{1000 * np.median(rounds[name]):.1f} ({_speedup(result, size, name, STOCK):.2f}x)"
        if name in rounds
        else ""
        for size, rounds in result["rounds"].items()
    ]
    return [
        name + (f" (exit {found['status']})" if found.get("status") else ""),
        *speeds,
        _cell(found.get("bytes"), ".1f", 1e6),
        _cell(found.get("kl"), ".4f"),
        _cell(found.get("error"), ".4f"),
        _cell(found.get("task"), ".2f"),
        _cell(found.get("wall_seconds"), ".0f"),
        _cell(found.get("cpu_seconds"), ".0f"),
        _cell(found.get("peak_bytes"), ".2f", 1e9),
    ]


def _verdict(result: Result) -> str:
    lines = []
    rivals = {"Peer": result["peer"], "Fastest regardless of accuracy": result["fastest"]}
    rivals |= {"ONNX Runtime's fastest recipe": result["ort"]} if result["ort"] else {}
    rivals |= {"Another runtime": CTranslate2.name} if CTranslate2.name in result["recipes"] else {}
    rivals |= {"The other result": AGAINST} if AGAINST in result["recipes"] else {}
    for label, rival in rivals.items():
        leads = [
            f" At batch {size}, {ours} runs at {_speedup(result, size, ours, rival):.2f}x its speed."
            for size, rounds in result["rounds"].items()
            for ours in OURS
            if ours in rounds and rival
        ]
        lines.append(f"- {label}: {rival or 'none'}.{''.join(leads)}")
    return "\n".join(lines)


def _claims(ours: str, result: Result) -> str:
    outside, claims = dict(result["recipes"][ours]), result["recipes"][ours]["claims"]
    outside["smaller"] = result["recipes"][STOCK]["bytes"] / outside["bytes"]
    if result["rounds"]:
        outside["speedup"] = _speedup(result, min(result["rounds"]), ours, STOCK)
    columns = {"kl": ".4f", "error": ".4f", "speedup": ".2f", "smaller": ".2f"}
    rows = [
        [source, *(_cell(figures.get(key), form) for key, form in columns.items())]
        for source, figures in (("its report.json", claims), ("measured here", outside))
    ]
    return _table([ours, "KL", "Error", "Times faster", "Times smaller"], rows)


def _cell(value: float | None, form: str, unit: float = 1) -> str:
    return "" if value is None else format(value / unit, form)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
