"""What is handed to Torch-TensorRT is tested anywhere; the compiler itself, only on a GPU."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import nnexport
from nnexport.errors import InputError
from nnexport.graph.original import Original
from nnexport.jobs.remeasure import drift
from nnexport.loading.data.samples import load_samples
from nnexport.loading.data.split import split_samples
from nnexport.loading.model import load_model
from nnexport.precision.fp16 import convert_to_fp16
from nnexport.precision.plan import Fp16Model
from nnexport.precision.validation import Validation
from nnexport.prepare import prepare
from nnexport.report.html import write_report
from nnexport.results.records import Settings
from nnexport.targets import target_for, torch_tensorrt
from nnexport.targets.torch_tensorrt.program import export_program
from nnexport.verdict.budget import Budget
from nnexport.verdict.expected import Reference
from nnexport.workspace import workspace
from tests.gpu_models import case
from tests.jobs import error, optimize
from tests.purposes import as_numbers
from tests.support import Net, captured_static

MISSING = torch_tensorrt.obstacle()


def test_int8_points_to_the_other_target_before_the_model_is_read():
    with pytest.raises(InputError, match='target="tensorrt" for int8'):
        nnexport.optimize("absent.pt", target="torch-tensorrt")


@pytest.mark.skipif(not MISSING, reason="needs a machine that cannot run Torch-TensorRT")
def test_what_is_missing_gives_the_install_line_before_the_model_is_read():
    with pytest.raises(InputError, match=r"pip install 'nnexport\[torch-tensorrt\]'"):
        nnexport.optimize("absent.pt", target="torch-tensorrt", precision="fp16")


def prepared(name, scratch, **options):
    model, data = case(name, count=16)
    source, settings = load_model(model), Settings(target="torch-tensorrt", precision="fp16", **options)
    samples = load_samples(source, data)
    return prepare(Original(source.module, samples.binding), samples, settings, scratch), samples, settings


def test_the_program_has_the_profiles_bounds_and_the_chosen_precisions():
    with workspace(1) as scratch:
        options = {"keep_float": ["head"], "shape_range": {"ids_1": (1, 10, 24)}}
        model, samples, settings = prepared("transformer", scratch, **options)
        split, reference = (
            split_samples(samples, 1, batched=True, lossy=True),
            Reference(model.graph.original, 0.1),
        )
        validation = Validation(
            Budget(0.1, 0.02, as_numbers(model.endings), reference=reference), split.search, scratch
        )
        chosen = convert_to_fp16(model.exported, split, validation, settings)
        profile = target_for(settings).profile(model.graph, model.exported, samples)
        program = export_program(model.graph, profile, chosen.fp16)
    assert sorted(int(bounds.upper) for bounds in program.range_constraints.values()) == [24, 32]
    assert program.example_inputs[0][0].shape == (8, 10)
    linears = program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    assert [node.meta["val"].dtype for node in linears] == [torch.float16] * 4 + [torch.float32]
    model, inputs = case("transformer", count=3)
    (actual,) = program.module()(*inputs.values())
    assert actual.dtype == torch.float32 and 1e-5 < error(model(**inputs), actual.numpy()) < 0.005


@pytest.mark.slow
def test_a_mask_too_large_for_fp16_is_raised_in_the_program():
    model, x = Net(lambda _, x: x.masked_fill(x < 0, -1e9).softmax(-1)), torch.tensor([[1.0, -1, 2]] * 2)
    graph = captured_static(model, x=x)
    names = {node.name for node in graph.nodes()}
    (actual,) = export_program(graph, {}, Fp16Model(None, names, names)).module()(x)
    assert 0 < error(model(x), actual.numpy()) < 0.001


def test_a_packed_recurrence_points_to_the_other_target():
    with workspace(1) as scratch:
        model, samples, settings = prepared("recurrent", scratch)
    with pytest.raises(InputError, match=r"in lstm\. Use target=.tensorrt"):
        target_for(settings).profile(model.graph, model.exported, samples)


def test_drift_unpickles_the_saved_program_only_when_it_is_trusted(tmp_path, monkeypatch):
    stored = shutil.copytree(Path(__file__).parents[2] / "stored/format1_tensorrt", tmp_path / "stored")
    report = nnexport.load(stored / "result", provider="cpu").report
    report.settings.target = "torch-tensorrt"
    write_report(stored / "result", report)
    package = mock.Mock(**{"load.side_effect": RuntimeError("no GPU")})
    monkeypatch.setattr(torch_tensorrt, "obstacle", lambda: None)
    monkeypatch.setattr(torch_tensorrt, "_package", lambda: package)
    args = {"in_features": 16, "hidden_sizes": [24], "out_features": 4}
    job = {"code": "nnexport.models:MLP", "args": args, "data": torch.randn(4, 16)}
    report = drift(stored / "model.safetensors", stored / "result", **job)
    assert report.simulated and "trust_pickle=True" in report.warnings[-1] and not package.load.called
    drift(stored / "model.safetensors", stored / "result", trust_pickle=True, **job)
    package.load.assert_called_once()


@pytest.mark.skipif(bool(MISSING), reason=f"needs Torch-TensorRT and a GPU: {MISSING}")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["residual", "transformer"])
def test_the_saved_program_holds_an_engine_and_loads_again(tmp_path, name, precision):
    import torch_tensorrt as package

    result = optimize(*case(name), tmp_path, target="torch-tensorrt", precision=precision)
    assert result.report.ok and not result.report.simulated
    program = package.load(str(result.path / "model.pt2"))
    assert any("execute_engine" in str(node.target) for node in program.graph.nodes)
    model, inputs = case(name, count=3)
    (actual,) = program.module()(*(x.cuda() for x in inputs.values()))
    assert error(model(**inputs), actual.cpu().numpy()) < 0.01
