"""Check the user's options before any long work."""

import glob
import json
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, get_args

from nnexport import passes, tasks
from nnexport.errors import InputError
from nnexport.graph.layers import lineage, matches
from nnexport.keywords import option
from nnexport.loading.importing import import_function
from nnexport.loading.raw.columns import BY_NAME, Columns
from nnexport.results.records import Precision, Settings, TargetName
from nnexport.runtimes.timing import checked_threads
from nnexport.runtimes.versions import OLDEST, spelled
from nnexport.tasks.choice import Intent, check_named_again, given_tasks
from nnexport.tensors import Range

METRICS = (*tasks.METRICS, "off")


def make_settings(
    *,
    target: str,
    precision: str,
    max_drift: float,
    max_kl: float | str | None,
    keep_float: Sequence[str],
    skip: Sequence[str],
    threads: int | None,
    shape_range: Sequence[str] = (),
    output: Sequence[str] = (),
    min_runtime: str | None = None,
    generate: bool = False,
    prune: bool = False,
    zero_padding: bool = False,
    state: Sequence[str] | Mapping[str, str] = (),
    columns: Columns = BY_NAME,
) -> Settings:
    _one_of("--target", target, get_args(TargetName))
    _one_of("--precision", precision, get_args(Precision))
    if precision == "int4" and not generate:
        raise InputError(
            "--precision int4 pays only when decoding token by token. Add --generate, or use int8."
        )
    skip = as_list("--skip", skip)
    for name in skip:
        _one_of("--skip", name, passes.NAMES)
    chosen = {
        "target": target,
        "precision": precision,
        "keep_float": as_list("--keep-float", keep_float),
        "skip": skip,
        "shape_range": _shape_ranges(as_list("--shape-range", shape_range)),
        "output": list(dict.fromkeys(as_list("--output", output))),
        "generate": bool(generate),
        "min_runtime": None if min_runtime is None else _runtime_version(min_runtime),
        "prune": bool(prune),
        "zero_padding": bool(zero_padding),
        "state": _states(state),
        "columns": list(columns.fed),
        "label": columns.label,
    }
    return with_limits(Settings.model_validate(chosen), max_drift=max_drift, max_kl=max_kl, threads=threads)


def with_limits(
    settings: Settings, *, max_drift: float | None, max_kl: float | str | None, threads: int | None
) -> Settings:
    """`max_kl` is a number, "off" (or None), or "auto" to leave it as it is."""
    settings = settings.model_copy(update={"threads": checked_threads(threads)})
    if max_drift is not None:
        settings.max_drift = limit("--max-drift", max_drift)
    if max_kl != "auto":
        settings.max_kl = None if max_kl is None or max_kl == "off" else limit("--max-kl", max_kl)
        settings.kl_forced = settings.max_kl is not None
    return settings


def with_task(
    settings: Settings, *, max_loss: float | None, metric: Any, preprocess: Any, task: Any = None
) -> tuple[Settings, Intent]:
    """What is None stays as it is. Also returns the user's functions; a stored name is never imported."""
    settings, function, given = settings.model_copy(), None, given_tasks(task)
    check_named_again(settings.task, given)
    if given.names or given.function:
        settings.task = given.names or [_function_name(given.function)]
    if max_loss is not None:
        settings.max_loss = limit("--max-loss", max_loss)
    if preprocess is not None:
        settings.preprocess = _function_name(preprocess)
    if isinstance(metric, str) and ":" not in metric:
        settings.metric = {re.sub("_", "", x): x for x in METRICS}.get(
            re.sub("[-_ ]", "", metric.lower()), metric
        )
        _one_of("--metric", settings.metric, (*METRICS, "FILE.py:NAME"))
    elif metric is not None:
        settings.metric, function = _function_name(metric), import_function("--metric", metric)
    if settings.metric == "off" and max_loss is not None:
        raise InputError(
            "--max-loss needs the task's score, which --metric off leaves out. Drop one of them."
        )
    if settings.metric not in (None, *METRICS) and function is None:
        if settings.max_loss is not None:
            raise InputError(
                f"The result's --max-loss is by your own metric, {settings.metric}. Name it again with "
                "--metric."
            )
        settings.metric = None
    return settings, Intent(given, function)


def _function_name(given: Any) -> str:
    name = (
        given.rpartition(":")[2]
        if isinstance(given, str)
        else getattr(given, "__name__", type(given).__name__)
    )
    return f"{name}()"


def _runtime_version(given: Any) -> str:
    found = re.fullmatch(r"v?(\d{1,3})\.(\d{1,3})(\.\d+)?", given.strip()) if isinstance(given, str) else None
    if not found or (int(found[1]), int(found[2])) < OLDEST:
        raise InputError(
            f"--min-runtime takes a version of ONNX Runtime from {spelled(OLDEST)} on, such as '1.20', "
            f"not {given!r}."
        )
    return spelled((int(found[1]), int(found[2])))


def command(model: Any, options: Mapping[str, Any]) -> list[str] | None:
    """The command line for a call with these options; None if it cannot name one of them."""
    words = ["nnexport", "optimize", model]
    for name, value in options.items():
        flag = "-o" if name == "out" else f"--{name.replace('_', '-')}"
        if isinstance(value, Mapping) and name in ("state", "task"):
            value = [f"{x}={y}" for x, y in value.items()]
        if isinstance(value, list | tuple) and name == "columns":
            value = ",".join(value) or []
        if isinstance(value, Mapping) and name == "args":
            try:
                value = json.dumps(value)
            except (TypeError, ValueError):
                return None
        is_repeated = isinstance(value, list | tuple) and name != "data"
        for item in value if is_repeated else ["off" if value is None else value]:
            words += [flag] if item is True else [flag, item]
    if not all(isinstance(word, str | os.PathLike | numbers.Real) for word in words):
        return None
    return [os.fsdecode(word) if isinstance(word, os.PathLike) else str(word) for word in words]


def check_patterns(patterns: Sequence[str], modules: Iterable[str]) -> None:
    """A mistyped pattern would otherwise quantize the very layer that it was meant to protect."""
    names = sorted({name for module in modules for name in lineage(module)})
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            near = ", ".join(get_close_matches(pattern, names, cutoff=0.4))
            hint = f"Similar names: {near}." if near else "`nnexport inspect` lists the names."
            raise InputError(f"--keep-float {pattern} matches no module. {hint}")


def layers_around(patterns: Sequence[str], modules: Iterable[str], called: Iterable[str]) -> list[str]:
    """Patterns for the layers that only read the weights of a matching module, such as an `out_proj`."""
    names = {name for module in called for name in lineage(module)}
    layers = names - {name.rpartition(".")[0] for name in names} - {""}
    parts = (x for x in modules if x not in names and any(matches(x, pattern) for pattern in patterns))
    found = {layer for part in parts for layer in layers.intersection(lineage(part))}
    return [
        glob.escape(x) for x in sorted(found) if not any(matches(y, z) for y in lineage(x) for z in patterns)
    ]


def idle_patterns(patterns: Sequence[str], modules: Sequence[str], called: Iterable[str]) -> list[str]:
    """Warnings. A module may be unused, or only hold weights for a forward that calls other modules too."""
    names = {name for module in called for name in lineage(module)}
    return [
        f"--keep-float {pattern} keeps nothing in float, because no such module is called. Name the module "
        "that uses its weights."
        for pattern in patterns
        if not (any(matches(name, pattern) for name in names) or layers_around([pattern], modules, names))
    ]


def as_list(flag: str, value: Any) -> list[str]:
    """A repeatable option, which in Python may also be one string."""
    if value is None:
        return []
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for item in items:
        if not isinstance(item, str):
            raise InputError(
                f"{option(flag)} takes a string or a list of strings, not a {type(item).__name__}."
            )
    return items


def _shape_ranges(texts: Sequence[str]) -> dict[str, Range]:
    ranges: dict[str, Range] = {}
    for text in texts:
        found = re.fullmatch(r"(.+)=(\d{1,9}):(\d{1,9}):(\d{1,9})", text.replace(" ", ""))
        least, usual, most = map(int, found.groups()[1:]) if found else (0, 0, 0)
        if not found or not 1 <= least <= usual <= most:
            raise InputError(
                f"--shape-range takes AXIS=MIN:OPT:MAX, rising from 1, as in batch=1:8:32, not {text!r}."
            )
        if found[1] in ranges:
            raise InputError(f"--shape-range gives '{found[1]}' twice. Keep one.")
        ranges[found[1]] = least, usual, most
    return ranges


def _states(given: Sequence[str] | Mapping[str, str]) -> dict[str, str] | None:
    texts = [f"{x}={y}" for x, y in given.items()] if isinstance(given, Mapping) else given
    if as_list("--state", texts) == ["off"]:
        return None
    states: dict[str, str] = {}
    for text in as_list("--state", texts):
        found = re.fullmatch(r"([^=]+)=([^=]+)", text.replace(" ", ""))
        if not found:
            raise InputError(f"--state takes INPUT=OUTPUT, as in hidden=new_hidden, or off, not {text!r}.")
        if found[1] in states:
            raise InputError(f"--state gives '{found[1]}' twice. Keep one.")
        states[found[1]] = found[2]
    return states


def _one_of(flag: str, value: str, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise InputError(f"{option(flag)} must be one of {', '.join(allowed)}, not {value!r}.")


def limit(flag: str, value: float | str) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        words = ", auto or off" if flag == "--max-kl" else ""
        raise InputError(f"{option(flag)} takes a number from 0 up{words}, not {value}.")
    return number
