import re
import shlex

import pytest

from nnexport import formatting
from nnexport.report import charts
from nnexport.report.advice import advise
from nnexport.report.html import outline
from nnexport.results import records
from nnexport.results.records import (
    Advice,
    Check,
    Choice,
    Input,
    Output,
    Pass,
    Search,
)
from tests.report.samples import (
    HOSTILE_NAMES,
    LAYERS,
    NAMES,
    SEARCH,
    answers,
    box,
    decoder_report,
    make_report,
    measured,
    resnet_layers,
    scores,
    with_parts,
)

OUTLINE = ["body", "body.0", "body.0.conv", "body.0.bn", "body.10", "body2", "check"]


def test_the_outline_puts_containers_first_and_keeps_calls_apart():
    calls = [("list.0.fc", 0), ("list.0", 0), ("list.0.fc", 1), ("list.0", 1), ("listen", 0), ("", 0)]
    rows = outline([measured(name, order / 10, call=call) for order, (name, call) in enumerate(calls)])
    assert [(row.layer and row.layer.label, row.depth, row.inside, row.worst_inside) for row in rows] == [
        (None, 0, 4, 0.3),
        ("list.0", 1, 1, 0.0),
        ("list.0.fc", 2, 0, 0.0),
        ("list.0@1", 1, 1, 0.2),
        ("list.0.fc@1", 2, 0, 0.0),
        ("listen", 0, 0, 0.0),
        ("(model)", 0, 0, 0.0),
    ]


def test_a_plot_of_many_values_keeps_its_peak_and_its_nan():
    values = [0.0] * 50_000
    values[25_001], values[-1] = 0.15, None
    chart = charts.bar_chart(values, "", "")
    x, y = re.fullmatch(r"M([\d.]+),100V([\d.]+)h[\d.]+V100Z", chart.bars).groups()
    assert (chart.top, round(float(x)), float(y)) == (0.2, 500, 25)
    assert chart.not_finite.startswith("M999.")


def test_the_page_opens_with_the_verdict_and_the_figures(show):
    page = show(make_report(ok=False, problems=["Over budget."], simulated=True, outputs=[scores(0.2)]))
    assert page.texts("#verdict > *") == ["Failed", "Over budget."]
    assert page.texts("header .tag") == ["simulated"]
    assert page.texts(".big") == ["2.01x faster", "3.92x smaller", "error 0.2"]
    assert page.texts("#outputs .over .name") == ["logits"]
    assert page.texts("#worst h3")[0] == "layer2.1.conv2 + bn2"
    assert len(page.texts("#worst .card:first-child :is(.histogram .area, .channels .bars)")) == 2
    assert page.texts("#recurrent .card:has(.line) h3") == ["rnn"]
    assert page.texts("#passes li")[0].split() == ["its", "output", "is", "read", "twice", "stem"]


def test_sorting(show):
    page = show(make_report(layers=LAYERS))
    page.click("th[data-key=local] button")
    assert page.texts(NAMES) == ["body2", "body.10", "body.0.bn", "body.0", "body.0.conv", "check"]
    page.click("th[data-key=local] button")
    assert page.texts(NAMES) == ["body.0", "body.0.bn", "body.10", "body2", "body.0.conv", "check"]
    page.click("th[data-key=local] button")
    assert page.texts(NAMES) == OUTLINE
    page.click("th[data-key=type] button")
    assert page.texts(NAMES)[:3] == ["check", "body.0.bn", "body.0"]


def test_filtering_reaches_into_folded_modules(show):
    page = show(make_report(layers=LAYERS))
    page.click("#fold-all")
    page.fill("#filter", "BATCHNORM body")
    assert page.texts(NAMES) == ["body.0.bn"]
    assert page.texts("#count") == ["1 of 6 layers"]
    page.fill("#filter", "no tensor")
    assert page.texts(NAMES) == ["check"]
    page.fill("#filter", " ")
    page.evaluate("byId('status').value = 'absorbed'; byId('status').dispatchEvent(new Event('change'))")
    assert page.texts(NAMES) == ["body.0.conv"]


def test_folding(show):
    page = show(make_report(layers=LAYERS))
    page.click("#layers tbody tr:nth-child(2) .fold")
    assert page.texts(NAMES) == ["body", "body.0", "body.10", "body2", "check"]
    page.click("#layers tbody tr:nth-child(1) .fold")
    assert page.texts(NAMES) == ["body", "body2", "check"]
    assert page.texts(".inside") == ["4 layers inside, worst adds 0.3"]
    page.click("#unfold-all")
    assert page.texts(NAMES) == OUTLINE


def test_among_two_thousand_layers_a_click_on_the_peak_finds_it(show):
    report = make_report(layers=resnet_layers(16, 18))
    plotted = [layer.name for layer in report.layers if layer.status == "measured"]
    page = show(report)
    page.click("#fold-all")
    assert page.texts("#count") == ["20 of 2036 layers"]
    page.click("#depth .local svg", across=(plotted.index("layer2.1.bn2") + 2) / len(plotted))
    assert page.texts(".found .name") == ["layer2.1.bn2"]
    assert page.texts("#readout")[0].startswith("layer2.1.bn2 (BatchNorm2d): adds 0.06,")


def test_names_are_text_wherever_they_appear(show):
    text = " ".join(HOSTILE_NAMES)
    names = [name.replace(".", ",") for name in HOSTILE_NAMES]  # a dot would start a submodule
    report = make_report(
        model=text,
        layers=[measured(name, 0.1, type=name, reason=name, step_error=[0.1]) for name in names],
        ok=False,
        **{field: [text] for field in ("problems", "warnings", "notes")},
        inputs=[Input(name=text, shape=[text, 1], dtype="float32", fixed={1: text})],
        outputs=[scores(name=text)],
        passes=[Pass(name=text, layers=[text], applied=False, reason=text)],
        checks=[Check(name=text, passed=False, detail=text)],
        advice=[Advice(text=text, flags=[text])],
        answers=answers(text),
    )
    page = show(report)
    assert page.texts(NAMES) == [formatting.visible(name) for name in names]
    assert page.evaluate("document.title") == f"{formatting.visible(text)} \u00b7 nnexport"
    assert page.evaluate("document.querySelectorAll('img, script').length") == 1
    page.fill("#filter", "*?")
    assert page.texts(NAMES) == [names[4]]


def test_a_report_with_next_to_nothing(show):
    output = Output(name="ids", dtype="int64", error=None, max_abs=None, cosine=None, mismatch=0.5)
    page = show(make_report(layers=[], outputs=[output], passes=[], speed=None, size=None))
    assert page.texts(".big") == ["mismatch 50.0%"]
    assert page.texts("#count") == ["0 of 0 layers"]


def test_from_the_worst_layers_to_the_next_command(show):
    page = show(make_report(layers=LAYERS, search=SEARCH, command=["nnexport", "optimize", "my net.pt"]))
    assert page.texts("#offered .flag") == ["--keep-float body.10", "--keep-float body.0.bn"]
    assert page.texts("#offered .effect")[1] == "about 10% less error, for 10% more time"
    for name in ("body.10", "body.0", "body.0.bn"):
        page.click(box(name))
    flags = "--keep-float body.10 --keep-float body.0 --keep-float body.0.bn"
    assert page.texts("#command") == [f"nnexport optimize 'my net.pt' {flags}"]
    assert page.texts("#effect") == ["Together: about 50% less error, for 50% more time"]
    assert page.evaluate("document.querySelectorAll('#offered :checked').length") == 2
    page.click("#copy")
    assert page.evaluate("getSelection().toString().trim()") == page.texts("#command")[0]
    assert page.evaluate("document.querySelector('.dot.chosen').style.cssText") == "left: 80%; top: 75%;"


def test_a_flag_is_one_word_for_a_shell_and_matches_only_its_layer(show):
    page = show(make_report(layers=[measured("$(rm x) 'a' [0]*", 0.1)]))
    page.click("#layers input")
    assert shlex.split(page.texts("#command")[0]) == ["--keep-float", "$(rm x) 'a' [[]0][*]"]


def test_sorting_shows_the_top(show):
    page = show(make_report())
    page.evaluate("table.parentElement.scrollTop = 900")
    page.click("th[data-key=local] button")
    assert page.evaluate("table.parentElement.scrollTop") == 0


def test_the_keyboard_reaches_every_control_and_the_plot(show):
    page = show(make_report(layers=LAYERS, search=SEARCH, command=["nnexport"]))
    controls = "[...document.querySelectorAll('button, input, select, summary, [tabindex]')]"
    stops = "e => e.checkVisibility() && !e.closest('tbody, pre') && (e.type != 'radio' || e.checked)"
    count = page.evaluate(f"(window.left = new Set([current.element, ...{controls}.filter({stops})])).size")
    for _ in range(count):
        page.press("Tab", 9)
        assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
        page.evaluate("left.delete(document.activeElement)")
    assert page.evaluate("left.size") == 0
    page.evaluate("byId('depth').focus()")
    for key, code in (("ArrowRight", 39), ("ArrowRight", 39), ("Enter", 13)):
        page.press(key, code)
    assert page.texts(".found:focus .name") == ["body.0"]


def test_a_dark_phone(show):
    page = show(make_report(search=SEARCH, command=["nnexport", "a" * 99]), width=390, scheme="dark")
    shown = "[...document.querySelectorAll('main *')].filter(e => e.checkVisibility())"
    assert page.evaluate(f"{shown}.filter(e => e.getBoundingClientRect().right > 390).length") == 0
    assert page.evaluate(
        "[...document.querySelectorAll('.scroll')].every(e => e.scrollWidth <= e.clientWidth)"
    )
    colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", colour))) < 50


@pytest.mark.parametrize("is_sorted", [False, True])
def test_going_back_restores_the_table_and_the_command_with_the_controls(show, tmp_path, is_sorted):
    page = show(make_report(layers=LAYERS, search=SEARCH, command=["nnexport"]))
    if is_sorted:
        page.click("th[data-key=local] button")
    for name in ("body.10", "body.0"):
        page.click(box(name))
    page.fill("#filter", "body.10")
    (tmp_path / "other.html").write_text("<p>Elsewhere")
    page.open(tmp_path / "other.html")
    page.back()
    assert page.texts(NAMES) == ["body.10"]
    assert sorted(page.texts("#command")[0].split(" --keep-float ")) == ["body.0", "body.10", "nnexport"]
    ticked = page.evaluate("[...document.querySelectorAll('#layers :checked')].map(e => e.ariaLabel)")
    assert sorted(ticked) == ["Keep body.0 in float", "Keep body.10 in float"]


def test_a_python_caller_gets_arguments_to_paste(show):
    settings = records.Settings(keep_float=["head"])
    report = make_report(
        layers=[*LAYERS, measured('it\'s "[0]"', 0.1)],
        search=SEARCH,
        settings=settings,
        outputs=[scores(0.2)],
    )
    report.from_python, report.machine.amx = True, True
    page = show(report.model_copy(update={"advice": advise(report)}))
    assert page.texts("#offered .flag")[0] == 'keep_float=["body.10"]'
    advice = ['keep_float=["body.10", "body.0.bn"]', 'precision="fp32"', 'target="openvino"']
    assert page.texts(".advice pre") == advice
    page.click(box("body.10"))
    page.click("#layers tbody tr:last-child input")
    assert eval(f"dict({page.texts('#command')[0]})") == {"keep_float": ["head", "body.10", 'it\'s "[[]0]"']}
    assert not re.search("--[a-z]|`", page.evaluate("document.querySelector('main').innerText"))


def test_layers_are_offered_and_sorted_by_their_gain_and_say_why_they_have_none(show):
    layers = [measured("noisy", 0.5), measured("quiet", 0.001), measured("relu", 0.3), measured("mid", 0.01)]
    shares = {"noisy": 0.0, "quiet": 0.64, "mid": 0.19}
    choices = [Choice(layers=[name], drift_share=x, time_share=x, time_added=x) for name, x in shares.items()]
    page = show(make_report(layers=layers, search=Search(choices=choices, trials=SEARCH.trials)))
    assert page.texts("#offered h3") == ["quiet", "mid"]
    page.click("th[data-key=gain] button")
    assert page.texts(NAMES) == ["quiet", "mid", "noisy", "relu"]
    assert page.texts("#layers .effect")[2:] == [
        "under 1% less error, for under 1% more time",
        "no estimate: it has no rounded weight of its own",
    ]
    for name in ("mid", "relu"):
        page.click(box(name))
    assert page.texts("#effect") == [
        "Together: about 10% less error, for 19% more time. "
        "No estimate for 1 of the 2 ticked: no rounded weight of their own"
    ]


@pytest.mark.parametrize(
    ("changes", "verdict", "tone"),
    [
        ({}, "Within budget", "good"),
        ({"ok": False, "problems": ["Too few samples."]}, "Failed", "bad"),
        ({"doubts": ["Too few samples."]}, "Too few samples to know", "warn"),
        ({"simulated": True}, "Within budget in simulation only", "warn"),
        ({"data": make_report().data.model_copy(update={"synthetic": True})}, "UNCHECKED", "warn"),
    ],
)
def test_one_banner_says_whether_it_can_ship(show, changes, verdict, tone):
    page = show(make_report(outputs=[with_parts(scores(0.06), all_values=0.06)], **changes))
    assert page.texts(".banner strong") == page.texts(f".banner.{tone} strong") == [verdict]
    assert len(page.texts(".banner")) == 1


def test_a_part_and_the_whole_are_named_and_each_has_its_upper_bound(show):
    page = show(make_report(outputs=[with_parts(scores(0.02), all_values=0.02, channel_3=0.04)]))
    assert page.texts("#drift p") == [
        "error 0.04",
        "in channel 3, on 64 held-out samples",
        "error 0.04 (up to 0.06) of a budget of 0.1",
    ]
    assert page.texts("#outputs [data-label=Error]") == ["0.02 (up to 0.03)"]


def test_a_tensorrt_result_shows_its_engine_and_claims_no_speed(show):
    engine = records.Engine(library="tensorrt-rtx", version="1", device=None, bytes=700_000_000)
    command = ["nnexport", "optimize", "a b.pt", "--data", "x.npz", "-o", "out", "--target", "tensorrt"]
    gpu = records.Gpu(profile={}, engine=engine)
    page = show(
        make_report(layers=LAYERS, search=SEARCH, gpu=gpu, speed=None, simulated=True, command=command)
    )
    assert page.texts("#verdict pre") == ["nnexport drift 'a b.pt' out --data x.npz"]
    assert page.texts("#speed .big") == ["not measured"] and "700 MB" in page.texts("#size")[0]
    page.click(box("body.10"))
    assert page.texts("#offered .effect")[0] == "about 34% less error"
    assert page.texts("#effect") == ["Together: about 34% less error"]


def test_the_filter_singles_out_a_name(show):
    layers = [measured("2", 0.1), measured("12", 0.1), measured("0", 0.1, type="Conv2d")]
    layers += [measured("head.0", 0.1), measured("head", 0.1), measured("attn", 0.1, type="Multihead")]
    page = show(make_report(layers=layers))
    for text, names in (
        ("2", ["2"]),
        ("head", ["head", "head.0"]),
        ("ea", ["head", "head.0"]),
        ("conv", ["0"]),
    ):
        page.fill("#filter", text)
        assert page.texts(NAMES) == names


def test_matches_begin_at_the_top_and_clearing_the_filter_keeps_the_place(show):
    page = show(make_report(layers=resnet_layers(8, 6)))
    page.evaluate("table.parentElement.scrollIntoView(); table.parentElement.scrollTop = 9000")
    page.fill("#filter", "layer5")
    assert page.evaluate("table.parentElement.scrollTop") == 0
    page.fill("#filter", " ")
    edge = "table.tHead.rows[0].cells[0].getBoundingClientRect().bottom"
    first = f"rows.find(row => row.element.getBoundingClientRect().bottom > {edge} + 3).name"
    assert page.evaluate(first) == "layer5"


def test_copy_is_one_tab_from_a_ticked_row(show):
    page = show(make_report(command=["nnexport"]))
    page.click(box("layer2.1.bn2"))
    page.press("Tab", 9)
    page.evaluate("document.activeElement.click()")
    assert page.evaluate("getSelection().toString().trim()") == "nnexport --keep-float layer2.1.bn2"


def test_a_decoder_shows_its_answers_side_by_side_and_what_was_timed(show):
    page = show(decoder_report())
    assert page.texts(".pair div p") == ["It is Paris", "It is Lyon"]
    assert len(set(page.evaluate("[...document.querySelectorAll('.pair div')].map(e => e.offsetTop)"))) == 1
    assert "12 of 16 answers" in page.texts("#answers")[0] and "4.9% less likely" in page.texts(".pair")[0]
    assert page.texts("#speed .big") == ["2.01x faster for one decoding step"]
    assert page.texts(".pair > p")[0] == "a.wav: Paris"
    assert page.texts("#task .big") == ["perplexity 30,980 \u2192 30,990"]


def test_a_phone_shows_the_drift_at_once_and_has_boxes_to_tap(show):
    page = show(decoder_report(), width=390, height=660)
    assert page.evaluate("byId('drift').getBoundingClientRect().bottom") < 660
    assert page.evaluate("boxes.every(e => e.offsetWidth >= 24 && e.labels[0].offsetHeight >= 44)")
    page.click("#worst .flag")
    assert page.evaluate("ticked.size") == 1


@pytest.mark.parametrize("width", [920, 1121])
def test_no_heading_of_the_table_is_clipped(show, width):
    page = show(make_report(), width=width)
    page.click("th[data-key=error] button")
    assert page.evaluate("[...table.tHead.rows[0].cells].every(e => e.scrollWidth <= e.clientWidth)")


def test_a_closed_loop_shows_its_error_over_time(show):
    state = records.State(pairs={"h": "next"}, steps=200, exact=False, errors=[0.0, 0.01, 0.02])
    page = show(make_report(state=state))
    assert page.texts("#stream .x span") == ["step 1", "step 200"]
    assert page.evaluate("document.querySelector('#stream .line').getAttribute('d')").endswith("L1000.0,0.0")
    assert "at 3 of the 200 steps" in page.texts("#stream figcaption")[0]
    dots = page.evaluate("document.querySelector('#stream .dots').getAttribute('d')")
    assert dots == "M0.0,100.0h0M500.0,50.0h0M1000.0,0.0h0"
