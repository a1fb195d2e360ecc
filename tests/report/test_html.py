import re
import shlex
import shutil

import pytest

from nnexport import formatting
from nnexport.report import charts
from nnexport.report.html import outline, render
from nnexport.results.records import Advice, Check, Choice, Input, Layer, Output, Pass, Search, TradeOff
from tests.report.browser import Browser
from tests.report.samples import HOSTILE_NAMES, make_report, measured, resnet_layers, scores

NAMES = "#layers tbody .name"
LAYERS = [
    Layer(name="body.0.conv", type="Conv2d", status="absorbed", into="body.0.bn"),
    measured("body.0.bn", 0.02, type="BatchNorm2d"),
    measured("body.0", 2e-7, type="Block"),
    measured("body.10", 0.3),
    measured("body2", None),
    Layer(name="check", type="Assert", status="unmeasured", reason="it returns no tensor"),
]
OUTLINE = ["body", "body.0", "body.0.conv", "body.0.bn", "body.10", "body2", "check"]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    browser = Browser(executable, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Whatever the test then does, the page must not fail or fetch anything."""

    def show(report, **options):
        (tmp_path / "report.html").write_text(render(report), encoding="utf-8")
        browser.open(tmp_path / "report.html", **options)
        return browser

    yield show
    assert browser.seen("Runtime.exceptionThrown") == []
    fetched = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
    assert fetched == [(tmp_path / "report.html").as_uri()]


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
    assert page.texts(".big") == ["2.01x faster", "3.92x smaller", "0.2 error"]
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
    assert page.texts(".big") == ["50.0% mismatch"]
    assert page.texts("#count") == ["0 of 0 layers"]


SEARCH = Search(
    choices=[
        Choice(layers=["body.0.conv", "body.0.bn"], drift_share=0.19, time_share=0.1),
        Choice(layers=["body.10"], drift_share=0.56, time_share=0.4),
    ],
    trials=[
        TradeOff(time_saved=1.25, budget_used=2, measured=True),
        TradeOff(time_saved=1, budget_used=0.5, measured=True, chosen=True),
        TradeOff(time_saved=0, budget_used=0),
    ],
)


def box(name):
    return f"#layers input[aria-label='Keep {name} in float']"


def test_from_the_worst_layers_to_the_next_command(show):
    page = show(make_report(layers=LAYERS, search=SEARCH, command=["nnexport", "optimize", "my net.pt"]))
    assert page.texts("#worst .flag")[1:] == ["--keep-float body.10", "--keep-float body.0.bn"]
    assert page.texts("#worst .effect")[2] == "about 10% less error, for 1.21 ms"
    for name in ("body.10", "body.0", "body.0.bn"):
        page.click(box(name))
    flags = "--keep-float body.10 --keep-float body.0 --keep-float body.0.bn"
    assert page.texts("#command") == [f"nnexport optimize 'my net.pt' {flags}"]
    assert page.texts("#effect") == ["Together: about 50% less error, for 6.05 ms"]
    assert page.evaluate("document.querySelectorAll('#worst :checked').length") == 2
    page.click("#copy")
    assert page.evaluate("getSelection().toString().trim()") == page.texts("#command")[0]
    assert page.evaluate("document.querySelector('#trade-off .chosen').getAttribute('d')") == "M800.0,75.0h0"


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
    count = page.evaluate(f"(window.left = new Set({controls}.filter(e => e.checkVisibility()))).size")
    for _ in range(count):
        page.press("Tab", 9)
        assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
        page.evaluate("left.delete(document.activeElement)")
    assert page.evaluate("left.size") == 0
    page.evaluate("byId('depth').focus()")
    for key, code in (("ArrowRight", 39), ("ArrowRight", 39), ("Enter", 13)):
        page.press(key, code)
    assert page.texts(".found .name") == ["body.0"]


def test_a_dark_phone(show):
    page = show(make_report(search=SEARCH, command=["nnexport", "a" * 99]), width=390, scheme="dark")
    shown = "[...document.querySelectorAll('main *')].filter(e => e.checkVisibility())"
    assert page.evaluate(f"{shown}.filter(e => e.getBoundingClientRect().right > 390).length") == 0
    assert page.evaluate(
        "[...document.querySelectorAll('.scroll')].every(e => e.scrollWidth <= e.clientWidth)"
    )
    colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", colour))) < 50
