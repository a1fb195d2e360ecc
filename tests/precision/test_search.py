import pytest

from nnexport.precision.search import Option, fallbacks, fewest_steps


def test_the_most_efficient_fallback_comes_first():
    options = {
        "costly": [Option("static", 10, 5.0), Option(None, 110, 0)],
        "cheap": [Option("static", 1, 1.0), Option(None, 2, 0)],
    }
    assert fallbacks(options) == [("cheap", None, 1.0), ("costly", None, 0.05)]


def test_an_option_is_used_only_where_it_helps():
    options = {
        "helped": [Option("static", 1, 9.0), Option("dynamic", 2, 0.1), Option(None, 4, 0)],
        "not helped": [Option("static", 1, 3.0), Option("dynamic", 2, 2.9), Option(None, 4, 0)],
    }
    assert [step[:2] for step in fallbacks(options)] == [
        ("helped", "dynamic"),
        ("not helped", None),
        ("helped", None),
    ]


@pytest.mark.parametrize("needed", [1, 2, 7, 39, 40])
def test_finds_the_fewest_steps(needed):
    assert fewest_steps(40, lambda n: n >= needed) == needed


def test_takes_every_step_when_nothing_fits():
    assert fewest_steps(9, lambda n: False) == 9
