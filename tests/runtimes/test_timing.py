"""Timing, against a simulated machine whose true figures are known."""

import numpy as np
import pytest

from nnexport.runtimes import timing


class Machine:
    """Stands in for the `time` module. A call is 3x slower while another's threads still spin."""

    def __init__(self):
        self.now = self.cpu = self.spins_until = 0.0
        self.latest = None
        self.order = []

    def perf_counter(self):
        return self.now

    thread_time = perf_counter

    def process_time(self):
        return self.cpu

    def sleep(self, seconds):
        self.cpu += min(max(self.spins_until - self.now, 0), seconds)
        self.now += seconds

    def model(self, name, seconds, spin=0.0, cold=0.0):
        def call():
            robbed = not spin and self.now < self.spins_until
            self.now += seconds * (3 if robbed else 1) + (cold if self.latest != name else 0)
            self.latest = name
            self.order.append(name)
            if spin:
                self.spins_until = self.now + spin

        return call


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(timing, "time", Machine())
    return timing.time


@pytest.mark.parametrize("seconds", [5e-6, 1e-3, 0.02, 1.0])
def test_neither_spinning_threads_nor_cold_caches_count(machine, seconds):
    calls = {
        "stock": machine.model("stock", 2 * seconds, spin=0.07, cold=0.002),
        "ours": machine.model("ours", seconds, cold=0.002),
    }
    times = timing.interleaved(calls, seconds=0.1)
    assert len(times["stock"]) == len(times["ours"]) >= 5
    assert times["ours"] == pytest.approx(seconds, rel=0.01)
    assert timing.ratio(times["stock"], times["ours"]) == pytest.approx(2, rel=0.01)


def test_the_order_rotates_and_slow_calls_are_not_repeated(machine):
    timing.interleaved({name: machine.model(name, 1.0) for name in "abc"}, seconds=0, min_rounds=3)
    assert "".join(machine.order) == "aabbcc" + "abc" + "bca" + "cab"


def test_rounds_fill_the_time(machine):
    times = timing.interleaved({name: machine.model(name, 0.25) for name in "ab"}, seconds=9.9)
    assert len(times["a"]) == 20


def test_calls_that_other_work_delays_do_not_count(machine):
    delays = iter(np.random.default_rng(0).choice([0, 0.004, 0.02], 10_000, p=[0.2, 0.4, 0.4]))

    def disturbed(seconds):
        return lambda: machine.sleep(seconds + next(delays))

    times = timing.undisturbed([disturbed(0.003), disturbed(0.001)], seconds=0.5)
    assert times == pytest.approx([0.003, 0.001])


def test_the_ratio_pairs_rounds():
    assert timing.ratio(np.array([2.0, 20, 4]), np.array([1.0, 10, 100])) == 2


def test_latencies_leave_out_the_first_call(machine):
    times = timing.latencies(machine.model("a", 0.125, cold=8), seconds=1)
    assert times.tolist() == [0.125] * 8


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("150000 100000", 2), ("5000 100000", 1)])
def test_default_threads_respect_a_containers_quota(monkeypatch, quota, cores):
    monkeypatch.setattr(timing.os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(timing.Path, "read_text", lambda _: quota)
    assert timing.default_threads() == cores


def test_rounds_are_noisy_if_they_spread_or_the_thread_waits_for_a_core():
    steady = timing.Rounds(a=np.array([1, 1.02, 0.98, 1, 3]), b=np.full(5, 2.0))
    assert not steady.noisy and timing.Rounds(steady, c=np.array([1, 1.5, 1, 2, 1.4])).noisy
    steady.waited = 0.4
    assert steady.noisy
