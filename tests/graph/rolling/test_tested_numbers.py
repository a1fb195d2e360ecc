"""The copy of the interpreter's stack gives each test the numbers that Python gave it."""

import math
from collections import deque

import pytest

from nnexport.graph.rolling.tested_numbers import tested_numbers as listening


class Settings:
    window, table = 40, {"late": 7}

    @property
    def twice(self):
        return 2 * self.window

    def plus(self, more=0):
        return self.window + more


def over_several_lines(t, s, items):
    return t > (
        s.window  # a comment keeps this apart
        + len(items)
    )


def after_an_error(t, s, _):
    try:
        s.table["absent"]
    except KeyError:
        return t < s.window


CASES = [
    (lambda t, s, _: t > 2 * s.window, [("order", 3, 80)]),
    (lambda t, s, _: -t != s.twice - s.table["late"], [("equality", -3, 73)]),
    (lambda t, s, _: t >= s.plus(more=2), [("order", 3, 42)]),
    (lambda t, s, _: 1 < t < s.window, [("order", 1, 3), ("order", 3, 40)]),
    (lambda t, s, items: t < (s.window if items else 9), [("equality", 2, 0), ("order", 3, 40)]),
    (lambda t, s, _: min(t, math.ceil(s.window / 3)), [("order", 3, 14)]),
    (lambda t, s, _: t % s.window == 0, [("division", 3, 40), ("equality", 3, 0)]),
    (lambda t, s, _: t in (5, s.window), [("equality", 3, 5), ("equality", 3, 40)]),
    (lambda _, s, items: items[-s.twice :], [("order", 2, 80)]),
    (lambda _, s, items: deque(items, maxlen=s.window + 1), [("bound", None, 41)]),
    (lambda t, _, items: t > items.count("a"), [("order", 3, None)]),
    (over_several_lines, [("order", 3, 42)]),
    (after_an_error, [("order", 3, 40)]),
]


@pytest.mark.parametrize(("function", "expected"), CASES)
def test_the_numbers_of_each_test(function, expected):
    with listening(lambda frame: frame.f_code is function.__code__) as tests:
        function(3, Settings(), ["a", "b"])
    assert [(test.kind, *pair) for test, pairs in tests.items() for pair in pairs] == expected
