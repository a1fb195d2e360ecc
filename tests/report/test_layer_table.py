"""The page's table of layers in a browser: filters, folds, the keyboard, and going back."""

import pytest

from nnexport.results.records import Choice, Search
from tests.report.samples import LAYERS, NAMES, SEARCH, box, make_report, measured, resnet_layers

EDGE = "table.tHead.getBoundingClientRect().height + scroller.getBoundingClientRect().top"
TOP_ROW = f"listed.find(row => row.element.getBoundingClientRect().bottom > {EDGE} + 4).name"
FOCUSED = "#layers tr:focus .name"


def fold(name):
    return f"#layers tr:has({box(name).removeprefix('#layers ')}) .fold"


def test_a_filtered_block_can_be_folded(show):
    page = show(make_report())
    page.fill("#filter", "layer2")
    page.click(fold("layer2.1"))
    assert [name for name in page.texts(NAMES) if name.startswith("layer2.1")] == ["layer2.1"]
    assert "layer2.2.bn1" in page.texts(NAMES)
    page.click("#fold-all")
    assert page.texts(NAMES) == ["layer2"]
    page.fill("#filter", " ")
    assert page.texts("#count") == ["92 of 92 layers"]


@pytest.mark.parametrize("width", [390, 1200])
@pytest.mark.parametrize(("text", "first"), [("layer5.2", "layer5.2"), ("5.2.bn", "layer5.2.bn1")])
def test_clearing_the_filter_with_backspace_keeps_the_place(show, text, first, width):
    page = show(make_report(layers=resnet_layers(8, 6)), width=width)
    page.click(fold("layer5"))
    page.fill("#filter", text)
    for _ in text:
        page.press("Backspace", 8)
    assert page.evaluate("byId('filter').value") == ""
    assert page.evaluate(TOP_ROW) == first


@pytest.mark.parametrize("width", [390, 1200])
@pytest.mark.parametrize("selector", [box("layer2.1.bn2"), "#worst input"])
def test_ticking_moves_nothing_and_shows_the_command(show, selector, width):
    page = show(make_report(command=["nnexport", "optimize", "word " * 18]), width=width)
    element = f'document.querySelector("{selector}")'
    page.evaluate(f"{element}.scrollIntoView({{block: 'center'}})")
    positions = f"[{element}, {element}.closest('tr, .card')].map(e => e.getBoundingClientRect().toJSON())"
    before = page.evaluate(positions)
    page.evaluate(f"{element}.click()")
    assert page.evaluate(positions) == before
    copy = page.evaluate("byId('copy').getBoundingClientRect().toJSON()")
    assert before[0]["bottom"] < copy["top"] < copy["bottom"] < 900


@pytest.mark.parametrize("change", ["th[data-key=local] button", fold("layer1")])
def test_going_back_restores_the_sort_the_folds_and_the_place(show, tmp_path, change):
    page = show(make_report(search=SEARCH, command=["nnexport"]))
    page.click("#mix-1")
    page.click(change)
    page.evaluate("scroller.scrollTop = 700")
    state = f"[{TOP_ROW}, scroller.scrollTop, scrollY, sorting, byId('command').textContent]"
    before = page.texts(NAMES), page.evaluate(state)
    page.evaluate("addEventListener('unload', () => {}); window.first = true")  # so it is loaded anew
    (tmp_path / "other.html").write_text("<p>Elsewhere")
    page.open(tmp_path / "other.html")
    page.back()
    assert page.evaluate("window.first") is None
    assert (page.texts(NAMES), page.evaluate(state)) == before


def test_one_tab_gets_past_the_table_and_the_arrows_work_inside_it(show):
    page = show(make_report(command=["nnexport"]))
    page.evaluate("document.querySelector('th:last-child button').focus()")
    page.press("Tab", 9)
    assert page.texts(FOCUSED) == ["layer1"]
    for key, code in (("ArrowLeft", 37), ("ArrowDown", 40), ("ArrowDown", 40), (" ", 32)):
        page.press(key, code)
    assert page.texts(FOCUSED) == ["layer2.0"]
    assert page.texts("#command") == ["nnexport --keep-float layer2.0"]
    page.press("Tab", 9)
    assert page.evaluate("document.activeElement.id") == "copy"


def test_enter_on_the_plot_moves_the_focus_to_a_layer_without_a_box(show):
    page = show(make_report(layers=[measured("plain", 0.1, precision="fp32")]))
    page.evaluate("byId('depth').focus()")
    page.press("Enter", 13)
    assert page.texts(FOCUSED) == ["plain"]


def test_by_gain_layers_come_before_their_blocks(show):
    page = show(make_report(layers=LAYERS, search=SEARCH))
    page.click("th[data-key=gain] button")
    assert page.texts(NAMES)[:4] == ["body.10", "body.0.conv", "body.0.bn", "body.0"]


def test_the_plot_marks_the_layers_that_gain_and_not_the_tallest(show):
    shares = {"tallest": 0.0, "second": 0.19, "first": 0.64}
    layers = [measured(name, 0.4 - x / 2) for name, x in shares.items()]
    choices = [Choice(layers=[name], drift_share=x, time_share=x) for name, x in shares.items()]
    page = show(make_report(layers=layers, search=Search(choices=choices, trials=SEARCH.trials)))
    assert page.texts("#offered h3") == ["first", "second"]
    ranks = page.evaluate("[...document.querySelectorAll('#depth .rank')].map(e => e.style.left)")
    assert ranks == ["83.3%", "50%"] and page.texts("#offered .rank") == ["1", "2"]
    assert page.evaluate("document.querySelector('#depth .marked').getAttribute('d')").count("M") == 2
    assert "need not be the tallest" in page.texts("#marks")[0]


@pytest.mark.parametrize("width", [390, 1121, 1200])
def test_no_type_or_note_breaks_inside_a_word(show, width):
    layer = measured(
        "wav2vec2.encoder.layers.11.feed_forward.intermediate_dense",
        0.1,
        type="Wav2Vec2EncoderLayerStableLayerNorm",
        lowering="dynamic",
        precision_reason="its multiplications are absorbed into wav2vec2.encoder.layers.11.final_layer_norm",
    )
    page = show(make_report(layers=[layer], search=SEARCH), width=width)
    broken = """[...rows.at(-1).element.querySelectorAll('*')].flatMap(e => [...e.childNodes])
      .flatMap(node => [...(node.data ?? '').matchAll(/\\w+/g)].map(word => {
        const range = new Range();
        range.setStart(node, word.index), range.setEnd(node, word.index + word[0].length);
        return range.getClientRects().length;
      }))"""
    assert set(page.evaluate(broken)) == {1}
    assert page.evaluate("scroller.scrollWidth <= scroller.clientWidth")
