"""What the page says first, and how its plot of speed against drift chooses the next run."""

import io
from pathlib import Path

import pytest
import torch
from rich.console import Console
from torch import nn

from nnexport.report.advice import advise
from nnexport.report.mixes import measured_mixes
from nnexport.report.terminal import print_summary
from nnexport.results import records
from nnexport.results.records import Arithmetic, Figure, Report, Settings, Speed, Suggestion
from tests.jobs import mlp, optimize
from tests.report.samples import LAYERS, SEARCH, box, decoder_report, make_report, scores, with_parts

STORED = sorted(Path(__file__).parents[1].glob("stored/*/result/report.json"))
HELD_BACK = Arithmetic(int8=0.15, budget=0.85)


def speed(speedup):
    return Speed(fp32_ms=speedup, result_ms=1, speedup=speedup, shapes={"x": [1, 3, 224, 224]})


def advised(**changes):
    report = make_report(**{"layers": LAYERS, "search": SEARCH} | changes)
    return report.model_copy(update={"advice": advise(report)})


@pytest.mark.parametrize(("width", "height"), [(390, 660), (1200, 700)])
@pytest.mark.parametrize(
    ("suggestion", "gain", "flags"),
    [
        (Suggestion(cause="task", flags=["--task", "classify"], speedup=1.6), "1.6x", "--task classify"),
        (None, "1.3x", "--max-drift 0.33"),
    ],
)
def test_a_slow_result_opens_with_the_cause_one_change_and_its_gain(
    show, suggestion, gain, flags, width, height
):
    near = [scores(0.09)]  # the advice on that must not come first
    report = advised(speed=speed(1.02), arithmetic=HELD_BACK, suggestion=suggestion, outputs=near)
    page = show(report, width=width, height=height)
    cause, change = page.texts("#first-step p")
    assert cause == "15% of the arithmetic is int8; 85% is float to hold the budget."
    assert f"about {gain} as fast" in change and page.texts("#first-step pre") == [flags]
    assert page.evaluate("byId('first-step').getBoundingClientRect().bottom") < height


def test_a_slower_result_gets_advice_and_is_never_called_fast(show):
    page = show(advised(speed=speed(1 / 1.7), arithmetic=Arithmetic(int8=1)))
    assert "fp32 is about 1.7x as fast" in page.texts("#first-step")[0]
    assert page.texts("#first-step pre") == ["--precision fp32"]
    assert page.texts("#trade-off .x span") == ["all float", "most rounded"]
    assert page.texts(".mix b") == ["more rounded", "this result", "less rounded"]
    assert "1.70x slower" in page.texts("#trade-off > p")[0]


def test_a_slower_float_result_is_told_to_fix_its_sizes():
    (advice,) = advised(speed=speed(0.5), precision="fp32").advice
    assert advice.flags == ["--input", "x=1,3,224,224"] and "2.0x as fast" in advice.text


def test_the_summary_and_the_tile_lead_with_the_part_whose_interval_ends_highest(show):
    parts = [
        Figure(part="channel 1", metric="error", value=0.06, high=0.07, limit=0.1),
        Figure(part="channel 2", metric="error", value=0.04, high=0.09, limit=0.1),
    ]
    report = make_report(outputs=[scores(0.02).model_copy(update={"parts": parts})])
    print_summary(Console(file=(text := io.StringIO()), width=80), report)
    _, where, figure = show(report).texts("#drift p")
    assert (figure, where) == (
        "error 0.04 (up to 0.09) of a budget of 0.1",
        "in channel 2, on 64 held-out samples",
    )
    assert f"Drift logits: {figure} {where} Layers" in " ".join(text.getvalue().split())


def test_the_banner_the_tile_and_the_report_name_the_same_part(show, tmp_path):
    with pytest.warns(UserWarning):
        skip = ["weigh_costs", "tune_speed", "fit_budget"]
        result = optimize(mlp(16, 32, 6), torch.randn(48, 16), tmp_path, skip=skip, max_drift=1e-4)
    (output,), page = result.report.outputs, show(result.report)
    assert output.worst_part == max(output.parts, key=lambda x: x.high / x.limit).part
    assert (
        output.worst_part in page.texts("#verdict p")[0] and output.worst_part in page.texts("#worst-part")[0]
    )


def test_an_unsure_page(show):
    doubt = "Too few samples (9 held out) to show that the budget holds."
    page = show(
        advised(doubts=[doubt], outputs=[with_parts(scores(), channel_3=0.07)], speed=None), width=390
    )
    assert page.texts("#verdict.warn > *") == ["Too few samples to know", doubt]
    assert page.texts("#drift .spent") == ["error 0.07 (up to 0.105) of a budget of 0.1"]
    assert page.evaluate("document.querySelector('#drift .bound').style.width") == "100%"
    assert page.texts(".over") == page.texts(".banner.good") == []


def agreement(value):
    change = records.Change(item="row 7", text="<b>fine</b>", reference="positive", result="negative")
    summary = f"same label for {value:.0%} of 200 held-out texts"
    bounds = {"value": value, "low": value - 0.02, "high": value + 0.01, "samples": 200}
    return records.Agreement(
        task="classify", metric="same_label", summary=summary, examples=[change], **bounds
    )


@pytest.mark.parametrize("width", [390, 1200])
def test_a_page_whose_answers_differ_shows_them(show, width):
    page = show(make_report(agreement=agreement(0.96)), width=width)
    assert page.texts("#agreement p") == ["96.0% agree", "same label for 96% of 200 held-out texts"]
    assert page.texts("#changes p") == ["row 7: <b>fine</b>", "positive", "negative"]


def test_a_decoders_page_leads_with_its_equal_answers_and_no_card_is_alone(show):
    page = show(decoder_report().model_copy(update={"agreement": agreement(0.96), "task": None}), width=1200)
    assert page.texts(".tiles .big")[0] == "75.0% equal" and "same label" in page.texts("#agreement")[0]
    tops = page.evaluate("[...document.querySelectorAll('.tiles > *')].map(e => e.offsetTop)")
    assert [tops.count(top) for top in sorted(set(tops))] == [3, 2]


def test_without_a_task_the_first_screen_names_the_flag(show):
    tasks = [records.Purpose(task="unknown", outputs=["logits"], reason="")]
    page = show(make_report(tasks=tasks), width=1200, height=700)
    assert "--task says what the model is for" in page.texts("#no-task")[0]
    assert page.evaluate("byId('no-task').getBoundingClientRect().bottom") < 700


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(("limit", "state"), [(10, None), (4.5, "close to"), (3, "over")])
def test_a_loss_that_is_close_to_its_budget_gets_advice(show, labelled, limit, state):
    score = records.TaskScore(
        metric="accuracy", reference=90, result=86, samples=200, loss=4, low=3, high=4.4
    )
    figures = {"task": score, "agreement": agreement(0.99)} if labelled else {"agreement": agreement(0.96)}
    page = show(advised(settings=Settings(max_loss=limit), ok=state != "over", **figures))
    text = f"The task's loss is {state} the budget. Keep the worst layers in float."
    assert page.texts("#first-step p") == [text] * bool(state)


@pytest.mark.parametrize("width", [390, 1121, 1200])
def test_a_decoders_budget_bars_are_wide(show, width):
    parts = [
        Figure(part="all values", metric=x, value=0.00012, high=0.00123, limit=0.354) for x in ("KL", "gap")
    ]
    report = decoder_report()
    report.outputs[0].parts = parts
    widths = show(report, width=width).evaluate(
        "[...document.querySelectorAll('.track')].map(e => e.offsetWidth)"
    )
    assert len(widths) == 2 and min(widths) > 200


def test_the_command_for_the_gpu_names_the_results_folder(show, tmp_path):
    report = make_report(model="m", simulated=True, command=["nnexport", "optimize", "m.pt", "--data", "d"])
    assert show(report).texts("#verdict pre") == ["nnexport drift m.pt m.nnexport --data d"]
    result = optimize(mlp(8, 8), torch.randn(24, 8), tmp_path, target="tensorrt", precision="fp32")
    assert f"(model, &#34;{result.path}&#34;, data)" in (result.path / "report.html").read_text("utf-8")


def test_a_dot_puts_its_flags_into_the_next_command(show):
    page = show(advised(command=["nnexport", "optimize", "m.pt", "--max-drift", "0.1", "--prune"]))
    assert page.texts(".mix b") == ["about 1.33x as fast", "this result", "about 1.50x as slow"]
    assert page.texts(".mix .flag") == ["--max-drift 0.33", "--max-drift 0.033"]
    page.click(".dot[for=mix-1]")
    assert page.texts("#command") == ["nnexport optimize m.pt --prune --max-drift 0.33"]
    page.click("#mix-2")
    assert page.texts("#command") == ["nnexport optimize m.pt --max-drift 0.1 --prune"]


def test_a_python_caller_chooses_a_mix_with_arguments(show):
    page = show(advised(from_python=True, settings=Settings(keep_float=["head"])))
    page.click(".dot[for=mix-3]")
    page.click(box("body.10"))
    assert page.texts("#command") == ['max_drift=0.033, keep_float=["head", "body.10"]']


def test_no_timing_takes_part_in_the_plot_or_in_an_offer(show):
    one, other = (show(advised(speed=speed(x))).texts("#trade-off, .effect") for x in (1.01, 4))
    assert one == other


@pytest.mark.parametrize(
    ("task", "flags"), [("classify", "--max-drift 0.158 --max-kl 0.05"), ("unknown", "--max-kl off")]
)
def test_a_number_for_kl_is_offered_only_where_a_softmax_is_known(task, flags):
    report = advised(tasks=[records.Purpose(task=task, outputs=["logits"], reason="")]).model_copy(deep=True)
    report.search.trials[0].limits = {"max_drift": 0.04, "max_kl": 0.05}
    assert measured_mixes(report)[0].flags == flags.split()


def test_the_flags_of_a_mix_keep_the_order_of_the_search_and_pass_the_more_exact_mixes():
    report = advised(tasks=[], settings=Settings(max_drift=0.04, max_kl=0.001)).model_copy(deep=True)
    faster, own, exact = (mix.trial for mix in measured_mixes(report))
    faster.limits = {"max_drift": 0.06, "max_kl": 0.0011}
    own.limits = {"max_drift": 0.05, "max_kl": 0.004}
    exact.limits = {"max_drift": 0.02, "max_kl": 0.0001}
    flags = [" ".join(mix.flags) for mix in measured_mixes(report)]
    assert flags == ["--max-drift 0.08 --max-kl 0.004", "", "--max-drift 0.02 --max-kl 0.00025"]


def test_the_flags_of_a_mix_give_it_or_one_as_fast(tmp_path):
    model, data = mlp(*[512] * 5, 10), list(torch.randn(32, 32, 512))
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight)

    def run(max_drift):
        report = optimize(
            model, data, tmp_path, skip=["tune_speed"], task="regress", max_drift=max_drift
        ).report
        return report, report.search.trials[-1].time  # how much faster than float

    report, gain = run(0.016)
    faster = [mix for mix in measured_mixes(report) if mix.trial.time < 0.95]
    assert len(faster) > 1
    for trial, (flag, limit) in (faster[0], faster[-1]):
        again, new_gain = run(float(limit))
        assert flag == "--max-drift" and again.ok and new_gain / gain > 0.99 / trial.time


def test_the_page_says_what_the_result_was_made_from(show):
    origin = records.Origin(weights_sha256="a" * 64, samples_sha256="b" * 64, hub_name="o/m", revision="c1")
    texts = show(make_report(origin=origin, reused=["statistics"]), width=390).texts(".origin")
    assert texts.pop().startswith("reused work")
    assert texts == ["o/m@c1", f"weights SHA-256 {'a' * 64}", f"samples SHA-256 {'b' * 64}"]


def test_every_stored_report_still_makes_a_page(show):
    assert STORED
    for file in STORED:
        report = Report.model_validate_json(file.read_text("utf-8"))
        page = show(report.model_copy(update={"advice": advise(report)}))
        assert page.texts("#count") == [f"{len(report.layers)} of {len(report.layers)} layers"]
        assert page.seen("Runtime.exceptionThrown") == []
