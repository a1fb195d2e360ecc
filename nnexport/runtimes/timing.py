"""Latency measurements that stay fair on a busy machine."""

import math
import numbers
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from nnexport.errors import InputError

Timed = Callable[[], object]

_BLOCK_SECONDS = 0.01  # short, so that a disturbance hits every candidate of a round alike
_COLD_CACHE_SECONDS = 0.05  # in a call longer than this, refilling the caches does not show
_QUIET_WINDOW_SECONDS = 0.02  # longer than a scheduler tick, which is when CPU time is booked
_QUIET_WINDOWS = 15
_NOISY = 0.2
_MAX_THREADS = max(256, os.cpu_count() or 1)  # the runtimes abort the process if one cannot start


class Rounds(dict[str, np.ndarray]):
    """Seconds per call of each candidate in each round."""

    waited = 0.0  # the share of the time for which the calling thread had no core
    calls: dict[str, np.ndarray]  # the seconds of every single call

    @property
    def noisy(self) -> bool:
        """Other work took the cores, or the middle half of a candidate's rounds lie far apart."""
        quartiles = (np.quantile(times, [0.25, 0.5, 0.75]) for times in self.values())
        return bool(max([self.waited, *((high - low) / middle for low, middle, high in quartiles)]) > _NOISY)


def interleaved(calls: Mapping[str, Timed], *, seconds: float, min_rounds: int = 5) -> Rounds:
    """Time the candidates in turn, for about `seconds` after the warm-up.

    In a round every candidate runs one short block, and the block's median counts. The order rotates.
    """
    candidates = {name: _Candidate(call) for name, call in calls.items()}
    order = list(candidates.values())
    deadline = time.perf_counter() + seconds
    while order and (len(order[0].rounds) < min_rounds or time.perf_counter() < deadline):
        for candidate in order:
            candidate.run_block()
        order = order[1:] + order[:1]
    rounds = Rounds({name: np.array(candidate.rounds) for name, candidate in candidates.items()})
    rounds.calls = {name: np.concatenate(candidate.calls) for name, candidate in candidates.items()}
    rounds.waited = 1 - sum(x.working for x in order) / (sum(x.elapsed for x in order) or math.inf)
    return rounds


def undisturbed(calls: Sequence[Timed], *, seconds: float, min_rounds: int = 6) -> np.ndarray:
    """The seconds that each call takes when nothing else wants the CPU, to choose between the calls.

    They run in turn, for about `seconds`. Other work only ever adds time, so a low quantile counts. On a
    machine so busy that even the fastest calls were disturbed, the rounds go on for up to four times as long,
    unless their ranking is beyond doubt.
    """
    for call in calls:
        _time_each(call, 0, 2)  # ONNX Runtime takes two calls to plan and allocate its memory
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(4):
        deadline, rounds = time.perf_counter() + seconds, 0
        while rounds < min_rounds or time.perf_counter() < deadline:
            rounds += 1
            for call, found in zip(calls, times, strict=True):
                found.extend(_time_each(call, _BLOCK_SECONDS / 5, 1))
        low, next_lowest = np.array([np.quantile(found, [0.05, 0.25]) for found in times]).T
        is_ranked = (np.sort(next_lowest)[:-1] * (1 + _NOISY) < np.sort(low)[1:]).all()
        if is_ranked or (next_lowest < (1 + _NOISY / 2) * low).all():
            break
    return low


def ratio(baseline: np.ndarray, other: np.ndarray) -> float:
    """How many times faster `other` is: the median of `baseline / other` over the rounds."""
    return float(np.median(baseline / other))


def latencies(call: Timed, *, seconds: float, min_calls: int = 5) -> np.ndarray:
    """The seconds that each call took, in `seconds` of calling without a pause after the warm-up."""
    _warm_up(call)
    return _time_each(call, seconds, min_calls)


def default_threads() -> int:
    """The cores that this process may use, within its affinity mask and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no control group, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def checked_threads(threads: int | None) -> int:
    """The number of threads that the user asked for, or the default."""
    if threads is None:
        return default_threads()
    is_whole = isinstance(threads, numbers.Integral) and not isinstance(threads, bool)
    if not is_whole or not 1 <= threads <= _MAX_THREADS:
        raise InputError(
            f"--threads must be a whole number of at least 1 and at most {_MAX_THREADS}, not {threads!r}."
        )
    return int(threads)


class _Candidate:
    def __init__(self, call: Timed) -> None:
        self.call = call
        self.is_short = _warm_up(call) < _COLD_CACHE_SECONDS
        self.leaves_threads_spinning = _wait_for_quiet()
        self.rounds: list[float] = []
        self.calls: list[np.ndarray] = []
        self.elapsed = self.working = 0.0

    def run_block(self) -> None:
        if self.is_short:
            self.call()  # wakes its threads and refills the caches after the previous candidate
        before = time.thread_time()
        times = _time_each(self.call, _BLOCK_SECONDS, 1)
        self.working += time.thread_time() - before
        self.elapsed += float(times.sum())
        self.calls.append(times)
        self.rounds.append(float(np.median(times)))
        if self.leaves_threads_spinning:
            _wait_for_quiet()


def _warm_up(call: Timed) -> float:
    """Seconds of a warm call. ONNX Runtime takes two calls to plan and allocate its memory."""
    return float(_time_each(call, _BLOCK_SECONDS, 2).min())


def _time_each(call: Timed, seconds: float, min_calls: int) -> np.ndarray:
    times: list[float] = []
    end = time.perf_counter()
    deadline = end + seconds
    while len(times) < min_calls or end < deadline:
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        times.append(end - start)
    return np.array(times)


def _wait_for_quiet() -> bool:
    """Sleep until this process stops using the CPU, and say whether it was using it.

    The idle workers of a default ONNX Runtime session, or of OpenMP, spin for tens of milliseconds
    and would slow down whichever candidate comes next.
    """
    for window in range(_QUIET_WINDOWS):
        before = time.process_time()
        time.sleep(_QUIET_WINDOW_SECONDS)
        if time.process_time() - before < _QUIET_WINDOW_SECONDS / 10:
            return window > 0
    return True
