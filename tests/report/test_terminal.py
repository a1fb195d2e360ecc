import io
import shlex

import pytest
from rich.console import Console

from nnexport import formatting
from nnexport.report.advice import advise
from nnexport.report.html import render
from nnexport.report.terminal import print_summary
from nnexport.results.records import (
    Advice,
    Agreement,
    Arithmetic,
    Data,
    Layer,
    Output,
    Pass,
    Settings,
    Size,
    Speed,
    Suggestion,
)
from tests.report.samples import (
    HOSTILE_NAMES,
    SEARCH,
    decoder_report,
    make_report,
    measured,
    resnet_layers,
    scores,
)


def summary(report, width=80):
    console = Console(file=io.StringIO(), width=width)
    print_summary(console, report, "out")
    return console.file.getvalue()


def test_the_summary_gives_the_figures():
    lines = [" ".join(line.split()) for line in summary(make_report()).splitlines()]
    assert lines[:8] == [
        "OK resnet.pt: int8 for cpu",
        "Speed 2.01x faster: fp32 24.1 ms -> 12 ms, 2 threads, x=1,3,224,224",
        "Size 3.92x smaller: fp32 102 MB -> 26 MB",
        "Inputs x=batch,3,224,224 axis 1 fixed; axes 2, 3 fixed: fc needs it",
        "Drift logits: KL 0.011 of a budget of 0.02",
        "on 64 held-out samples",
        "Layers the worst of 92 (1 unmeasured) adds accumulated",
        "layer2.1.conv2 + bn2 int8 0.06 0.0679",
    ]
    assert "Passes fold_batchnorm: 24 applied, 1 refused (its output is read twice)" in lines


def test_two_thousand_layers_and_every_kind_of_message_fit_one_screen():
    report = make_report(
        layers=[*resnet_layers(16, 18), measured("very.deep." * 20 + "end", 0.5)],
        ok=False,
        simulated=True,
        data=Data(synthetic=True, total=8, calibration=4, search=2, held_out=2, layers=2),
        problems=["logits is over its budget."],
        warnings=["The inputs were synthetic. " * 4],
        notes=["The shape was assumed. " * 4],
        outputs=[scores(0.5)],
    )
    report.passes += [
        Pass(name=f"p{n % 2}", layers=[], applied=False, reason=f"{n} " * 50) for n in range(99)
    ]
    report.advice = advise(report)
    text = summary(report)
    *prose, flags, _ = text.splitlines()
    assert len(text.splitlines()) < 24
    assert max(map(len, prose)) <= 80
    assert prose[0].split() == [
        "FAILED",
        "resnet.pt:",
        "int8",
        "for",
        "cpu",
        "(simulated,",
        "synthetic",
        "data)",
    ]
    assert shlex.split(flags) == report.advice[0].flags
    assert "very.deep.end " in text
    assert " ".join(text.split()).count("The inputs were synthetic.") == 4


def test_the_output_that_is_over_budget_is_not_among_those_left_out():
    outputs = [scores(name=f"fine{n}") for n in range(30)]
    outputs.append(Output(name="ids", error=None, max_abs=None, cosine=None, mismatch=0.25))
    outputs.append(scores(error=None, name="broken"))
    text = summary(make_report(outputs=outputs))
    assert "Drift   broken: error NaN" in text
    assert "and 29 more outputs" in text
    assert "ids: 25.0% differ, of a budget of 10.0%" in summary(make_report(outputs=outputs[-2:]))


def test_a_long_reason_is_wrapped_and_not_cut():
    reason = "'start_logits' holds the padded positions: give them up with --zero-padding or --output"
    report = make_report(passes=[Pass(name="skip_padding", layers=[], applied=False, reason=reason)])
    report.inputs[0].fixed = {2: reason}
    text = summary(report, width=72)
    assert " ".join(text.split()).count(reason) == 2
    assert "\u2026" not in text and max(map(len, text.splitlines())) <= 72


def test_the_change_that_buys_speed_is_said_once():
    report = make_report(suggestion=Suggestion(cause="task", flags=["--task", "classify"], speedup=1.6))
    report.advice = advise(report)
    assert summary(report).count("--task classify") == summary(report).count("1.6x") == 1


def said(report):
    report.advice = advise(report)
    return " ".join(summary(report).split())


def given(total, held_out):
    return Data(synthetic=False, total=total, calibration=0, search=0, held_out=held_out, layers=1)


def test_a_faster_mix_stands_under_faster_and_hides_no_word_on_few_samples():
    speed = Speed(fp32_ms=1.02, result_ms=1, speedup=1.02, shapes={})
    text = said(make_report(speed=speed, search=SEARCH, data=given(24, 9)))
    assert "Faster about 1.3x as fast with --max-drift 0.33" in text and text.count("--max-drift") == 1
    assert "Next 9 of your 24 samples were held out. Give a hundred or more in all." in text


def test_only_who_gave_few_samples_is_asked_for_more():
    assert "judged on only 9 samples" in said(make_report(data=given(9, 9)))
    assert "a hundred" not in said(make_report(data=given(200, 8)))


def test_a_decoder_leads_with_its_equal_answers_and_says_what_was_timed():
    report, share = decoder_report(), {"value": 0.96, "low": 0.9, "high": 1, "samples": 16}
    report.agreement = Agreement(task="classify", metric="same_label", summary="same label", **share)
    assert (
        "Answers 12 of 16 answers equal the original's (up to 32 tokens each) at the first difference, the "
        "original rates the result's token 1.0% less likely than its own (the median; 4.9% at worst) with "
        "the earlier tokens given, same label"
    ) in said(report)
    assert "Speed 2.01x faster for one decoding step: fp32" in said(report)


@pytest.mark.parametrize(
    ("shares", "kept", "rest"),
    [
        ({"int8": 0.62}, [], "; 38% has no int8 form"),
        ({"int8": 0.3, "budget": 0.5}, [], "; 50% is float to hold the budget; 20% has no int8 form"),
        ({"int8": 0.62}, ["fc"], "; 38% is kept in float or has no int8 form"),
        ({"int8": 0.95}, [], " Size"),
    ],
)
def test_a_large_share_in_float_has_a_cause(shares, kept, rest):
    report = make_report(arithmetic=Arithmetic(**shares), settings=Settings(keep_float=kept))
    assert f"of the arithmetic is int8{rest}" in said(report)


def test_a_loss_is_called_one():
    speed = Speed(fp32_ms=1, result_ms=2, speedup=0.5, shapes={})
    text = summary(make_report(speed=speed, size=Size(fp32_bytes=1000, result_bytes=1500)))
    assert "2.00x slower" in text
    assert "1.50x larger" in text


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_names_are_text(name):
    advice = [Advice(text="Try.", flags=["--keep-float", name])]
    text = summary(make_report(layers=[measured(name, 0.1)], problems=[name], advice=advice), width=200)
    assert f"{formatting.visible(name)} " in text
    assert text.replace("\n", "").isprintable()
    assert shlex.split(text.splitlines()[-2]) == ["--keep-float", formatting.visible(name)]


def test_an_index_keeps_its_path_so_that_it_does_not_read_as_a_sum():
    conv = Layer(name="stem.0", type="Conv2d", status="absorbed", into="stem.1")
    assert "stem.0 + stem.1 " in summary(make_report(layers=[conv, measured("stem.1", 0.1)]))


def test_absorbed_layers_follow_their_own_call_through_a_chain():
    def absorbed(name, into, call):
        return Layer(name=name, type="T", status="absorbed", into=into, call=call, into_call=call)

    layers = [measured("act", 0.1), absorbed("conv", "bn", 1), absorbed("bn", "act", 1)]
    text = summary(make_report(layers=[*layers, measured("act", 0.2, call=1)]))
    assert [line.split("int8")[0].strip() for line in text.splitlines()[7:9]] == [
        "conv@1 + bn@1 + act@1",
        "act",
    ]


def test_a_report_with_nothing_measured():
    report = make_report(layers=[], outputs=[], passes=[], speed=None, size=None, ok=False)
    assert "none of 0 could be measured" in summary(report)


def test_without_data_the_summary_and_the_page_say_unchecked():
    checked = make_report()
    unchecked = checked.model_copy(update={"data": checked.data.model_copy(update={"synthetic": True})})
    assert summary(checked).startswith("OK ") and "UNCHECKED" not in render(checked)
    assert summary(unchecked).startswith("UNCHECKED ") and "Within budget" not in render(unchecked)
    assert "<strong>UNCHECKED</strong>" in render(unchecked)
