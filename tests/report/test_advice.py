import fnmatch
import math

from nnexport.report.advice import advise, worst_layers
from nnexport.results.machine import describe_machine
from nnexport.results.records import Data, Layer, Speed, Suggestion
from tests.report.samples import make_report, measured, scores


def flags(**changes):
    return [advice.flags for advice in advise(make_report(**changes))]


def test_the_worst_layers_add_most_and_nan_leads():
    layers = [
        measured("late", 0.01, error=0.9),
        Layer(name="gone", type="Conv2d", status="absorbed", into="late"),
        measured("null", None),
        measured("guilty", 0.2, error=0.2),
        measured("nan", math.nan),
    ]
    assert [layer.name for layer in worst_layers(make_report(layers=layers), 3)] == ["null", "nan", "guilty"]


def test_a_good_result_needs_no_advice():
    assert flags() == []


def test_over_budget_names_the_lowered_layers_that_matter():
    layers = [
        measured("twice", 0.2),
        measured("twice", 0.1, call=1),
        measured("float", 0.5, precision="fp32"),
        measured("second", 0.08),
        measured("slight", 0.001),
    ]
    expected = [["--keep-float", "twice", "--keep-float", "second"], ["--precision", "fp32"]]
    assert flags(layers=layers, outputs=[scores(error=0.2)]) == expected
    assert flags(layers=layers, outputs=[scores(kl=0.5)]) == expected


def test_a_pattern_matches_its_layer_only():
    pattern = flags(layers=[measured("heads[0]*", 0.2)], outputs=[scores(error=None)])[0][1]
    assert fnmatch.filter(["heads[0]*", "heads0", "heads[0]x"], pattern) == ["heads[0]*"]


def test_an_exact_rewrite_that_drifts_can_be_skipped():
    layers = [
        Layer(name="conv", type="Conv2d", status="absorbed", into="bn"),
        measured("bn", 0.3, precision="fp32"),
    ]
    assert flags(layers=layers, precision="fp32", outputs=[scores(0.3)]) == [["--skip", "fold_batchnorm"]]


def test_synthetic_figures_ask_for_data():
    data = Data(synthetic=True, total=8, calibration=4, search=2, held_out=2, layers=2)
    assert flags(data=data) == [["--data", "samples.npz"]]


def test_a_budget_that_costs_speed_can_be_widened():
    wider = Suggestion(cause="budget", flags=["--max-kl", "0.04"], speedup=1.52)
    (advice,) = advise(make_report(suggestion=wider))
    assert advice.flags == ["--max-kl", "0.04"] and "budget should make it about 1.5x as fast" in advice.text
    assert flags(speed=Speed(fp32_ms=1, result_ms=1, speedup=1, shapes={})) == []  # none is offered untried


def test_amx_suggests_openvino_for_the_default_target_alone():
    report = make_report()
    machine = report.machine.model_copy(update={"amx": True})
    assert flags(machine=machine) == [["--target", "openvino"]]
    assert flags(machine=machine, settings=report.settings.model_copy(update={"target": "openvino"})) == []


def test_the_machine_names_the_runtime_in_use():
    import onnxruntime

    assert onnxruntime.__version__ in describe_machine().versions.values()
