import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.shares import edits, share_of
from tests.purposes import task


@pytest.mark.parametrize(("same", "count"), [(254, 256), (20, 20), (0, 5), (31, 60)])
def test_one_answer_for_each_item_gets_the_exact_interval(same, count):
    exact = binomtest(same, count).proportion_ci()
    found = share_of([{None: (n < same, 1)} for n in range(count)])
    assert found == pytest.approx((same / count, exact.low, exact.high))


@pytest.mark.parametrize("hard", [1.0, 0.2, 0.05])
def test_the_interval_holds_where_a_few_items_have_most_of_the_changes(hard):
    random, rate = np.random.default_rng(0), 0.01

    def drawn():
        changed = random.binomial(50, rate / hard * (random.random(80) < hard))
        return share_of([{None: (50 - n, 50)} for n in changed])

    shares = [drawn() for _ in range(100)]
    assert sum(x.low <= 1 - rate <= x.high for x in shares) >= 90
    assert np.median([x.high - x.low for x in shares]) < 0.03


def slow_edits(a, b):
    if not (a and b):
        return len(a or b)
    return min(slow_edits(a[1:], b[1:]) + (a[0] != b[0]), 1 + slow_edits(a[1:], b), 1 + slow_edits(a, b[1:]))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(*[st.lists(st.sampled_from("abc"), max_size=5)] * 2)
def test_edits_are_the_fewest(before, after):
    assert edits(before, after) == slow_edits(before, after)


def agreement(of, before, after):
    items = (
        [ItemOutputs({"y": np.asarray(y, np.float32)}) for y in pair]
        for pair in zip(before, after, strict=True)
    )
    return of.agreement([of.compared(*pair) for pair in items])


def test_neighbours_that_stay():
    random = np.random.default_rng(0)
    before = random.normal(size=(60, 16)) * random.uniform(0.1, 5, (60, 1))
    after = before * (1 + 0.2 * random.normal(size=(60, 16)))

    def nearest(y, n):
        cosines = y @ y[n] / np.linalg.norm(y, axis=1)
        return set(np.argsort(-cosines)[1:11])

    expected = np.mean([len(nearest(before, n) & nearest(after, n)) / 10 for n in range(60)])
    assert agreement(task("embed"), before, after).value == pytest.approx(expected) and expected < 0.95
    assert agreement(task("embed"), before[:11], after[:11]) is None


def test_pairs_that_keep_their_order_among_items_and_within_lists():
    assert agreement(task("rank"), [1, 2, 3, 4], [1, 3, 2, 4]).value == pytest.approx(5 / 6)
    assert agreement(task("rank"), [[1, 2, 3], [9, 8, 8]], [[2, 1, 3], [9, 7, 8]]).value == pytest.approx(
        4 / 5
    )


def test_mean_iou_counts_a_small_class_like_a_large_one():
    before, after = np.zeros((2, 1, 2, 10, 10))
    before[0, 1, 0, :4], after[0, 1, 0, 2:4] = 1, 1
    found = agreement(task("segment", 1, dims=("batch", 2, 10, 10)), before, after)
    assert found.value == pytest.approx((2 / 4 + 96 / 98) / 2)


def test_entities_words_and_labels():
    def scores(*rows):
        return [np.eye(4)[row] for row in rows]

    dims = ("batch", "time", 4)
    tagged = scores([0, 1, 1, 0, 2, 3]), scores([0, 1, 0, 0, 2, 3])
    assert agreement(task("tag", 2, dims=dims), *tagged).value == pytest.approx(2 * 2 / 6)
    heard = scores([1, 1, 0, 1, 2, 0, 3]), scores([1, 0, 0, 1, 0, 0, 3])
    assert agreement(task("transcribe", 2, dims=dims), *heard).value == pytest.approx(3 / 4)
    assert agreement(task("multilabel", 1), [[1, 1, -1]], [[1, -1, -1]]).value == pytest.approx(2 / 3)
