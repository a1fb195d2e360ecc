"""Nested answers in the files of `nnexport run`."""

import csv
import json

import numpy as np

from nnexport.runtimes.rows import write_rows


def test_a_list_of_dicts_is_json_with_null_for_what_is_not_finite(tmp_path):
    row = {"item": 0, "found": [{"word": "NaN", "score": np.float32("nan"), "box": np.array([1, np.inf])}]}
    expected = [{"word": "NaN", "score": None, "box": [1, None]}]
    for name in ("out.jsonl", "out.csv"):
        write_rows(iter([row]), tmp_path / name, [])
    assert json.loads((tmp_path / "out.jsonl").read_text()) == {"item": 0, "found": expected}
    (cells,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert json.loads(cells["found"]) == expected
