"""A caller from Python is told keyword arguments, and the command line's user is told flags."""

import ast
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import nnexport
from nnexport import keywords
from nnexport.progress import FallbackWarning
from nnexport.report.wording import for_the_caller
from tests.jobs import mlp, optimize
from tests.report.samples import make_report
from tests.support import Net

FLAG = r"(?<![^\s(>])(--[a-z]|-o\b)"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("No sample is like it. Give --data more.", None),  # no phrase of ours
        ("--task fails (KeyError: try --task x)", "`task=` fails (KeyError: try --task x)"),
        ("kept in float by --keep-float a.*", 'kept in float by keep_float=["a.*"]'),
        ("--precision bf16 needs --target openvino.", 'precision="bf16" needs target="openvino".'),
        ("/a --data b does not exist. --data takes x.", "/a --data b does not exist. `data=` takes x."),
        (
            "--generate goes with neither --prune nor --zero-padding. Leave them out.",
            "generate=True goes with neither prune=True nor zero_padding=True. Leave them out.",
        ),
    ],
)
def test_errors_and_warnings_respell_our_own_words_alone(message, expected):
    kinds = nnexport.InputError, nnexport.DriftWarning, FallbackWarning
    assert {str(kind(message)) for kind in kinds} == {expected or message}
    before = keywords.FROM_PYTHON.set(False)
    try:
        assert {str(kind(message)) for kind in kinds} == {message}
    finally:
        keywords.FROM_PYTHON.reset(before)


def test_every_phrase_in_the_source_names_arguments_that_exist():
    known = {*inspect.signature(nnexport.optimize).parameters, "provider", "chat"}
    for file in Path(nnexport.__file__).parent.rglob("*.py"):
        source = file.read_text("utf-8")
        if file.name in ("cli.py", "keywords.py") or "--" not in source:
            continue
        for text in filter(keywords._pattern, keywords._strings(ast.parse(source))):
            flags = set(re.findall(r"(?<![^\s(])--[a-z-]+", re.sub("`.*?`", "", text)))
            flags -= set(keywords._ONLY_FLAGS)
            said = keywords.respelled(text.replace("\0", "x"))
            assert not any(flag in said for flag in flags), said
            assert {flag[2:].replace("-", "_") for flag in flags} <= known, text


def test_a_result_and_its_page_name_no_flag(tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        options = {"keep_float": "0", "max_drift": 1e-6, "skip": ["weigh_costs", "tune_speed", "fit_budget"]}
        result = optimize(mlp(16, 32, 4), None, tmp_path, **options)
    report, (warning,) = result.report, [x for x in caught if x.category is nnexport.DriftWarning]
    assert "`max_drift=` is 1e-06" in str(warning.message) and "Give `data=`." in " ".join(report.warnings)
    assert report.notes[0].startswith('Assumed input="input=batch,16"')
    assert not re.search(FLAG, report.model_dump_json(exclude={"advice", "command"}))
    page = (result.path / "report.html").read_text("utf-8")
    assert not re.search(FLAG, re.sub("(?s)<style>.*</style>|<script>.*</script>|<[^>]*>", " ", page))


def test_an_error_of_the_users_code_and_a_path_stay_as_they_are(tmp_path):
    def forward(_, x):
        raise RuntimeError("start me with --data or --max-drift 3")

    with pytest.raises(nnexport.InputError, match="start me with --data or --max-drift 3"):
        optimize(Net(forward, fc=nn.Linear(2, 2)), torch.randn(4, 2), tmp_path)
    with pytest.raises(nnexport.InputError, match=r"my --data x\.npz does not exist\. `data=` takes"):
        optimize(mlp(2, 2), tmp_path / "my --data x.npz", tmp_path)


def test_only_a_reports_messages_are_respelled():
    text = "--max-kl was given"
    report = for_the_caller(make_report(model=text, notes=[text], command=[text]))
    assert (report.model, report.command, report.notes) == (text, [text], ["`max_kl=` was given"])
