"""One contract for all runtimes: a call gives what ONNX Runtime gives, or raises, and the next call works."""

import random
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from numpy import inf, nan

import nnexport
from nnexport.errors import InputError
from nnexport.progress import FallbackWarning
from nnexport.results.records import Gpu, Settings
from nnexport.runtimes import openvino
from nnexport.runtimes import tensorrt as nvidia
from tests.gpu_models import needs_gpu
from tests.runtimes.results import make_result, onnx_model
from tests.runtimes.stand_in import CarelessEngine

pytestmark = pytest.mark.filterwarnings("ignore::nnexport.progress.ShownWarning")
needs_openvino = pytest.mark.skipif(bool(openvino.openvino_obstacle()), reason="needs OpenVINO")

WIDE = 2**24 + 1
CONSTANTS = """<float[5] table = {10, 11, 12, 13, 14}, float[2, 2] w = {1, -2, 3, 4}, float none = {0},
    int64 zero = {0}, int64 five = {5}, int64 thousand = {1000}, int64[1] first = {0}, int64[1] second = {1},
    int64 one = {1}, int64[3] codes = {7, 16777217, 5000000000}, int64[3] blocks = {-1, 2, 1},
    int64 largest = {9223372036854775807}>"""


@dataclass
class Case:
    """A graph, calls that the runtime must answer itself, and calls on which it might go wrong."""

    signature: str
    nodes: str
    good: list
    hard: list
    in_tensorrt: bool = True  # whether an engine is trusted with the good calls

    @property
    def graph(self):
        return f"{self.signature} {CONSTANTS} {{ {self.nodes} }}"


def pair(nodes, *hard, result="int64[n]"):
    good = [([7, -7, 100], [2, 2, -3]), ([1], [5])]
    return Case(f"(int64[n] a, int64[n] b) => ({result} y)", nodes, good, list(hard))


def lookup(nodes, result="float[k, 2]"):
    x = [[1, 2], [3, 4], [5, 6]]
    good = [(x, [[0, 1], [-1, -2]]), (x[:2], [[1, 0]])]
    hard = [(x, [[bad, 0]]) for bad in (3, -4, 10**8, 2**32)] + [(x, [[0, 2]]), (x[:1], [[1, 0]])]
    return Case(f"(float[n, 2] x, int64[m, 2] at) => ({result} y)", nodes, good, hard)


def floats(nodes, *good, **options):
    hard = [([[1, 2], [bad, 3]],) for bad in (nan, inf, -inf, -1, 0)] + [([[-inf, -inf]],), ([[3e38, nan]],)]
    calls = [([[1, 2], [3, 4]],), ([[5, 1]],), *((x,) for x in good)]
    return Case("(float[n, 2] x) => (float[n, 2] y)", nodes, calls, hard, **options)


def scan(nodes, *hard, **options):
    body = f"body = step (float h, int64 i) => (float next, float out) {{ {nodes} out = Identity(next) }}"
    graph = f"last, y = Scan<num_scan_inputs = 1, {body}>(none, a)"
    return Case("(int64[n] a) => (float[n] y)", graph, [([1, 4, 0],), ([2],)], list(hard), **options)


LAYER = "h = MatMul(z, w) y = Relu(h)"
NAN_TO_NUM = """m = IsNaN(v) u = Where(m, none, v) i = IsInf(v) g = Greater(v, none) p = And(g, i)
    z = Where(p, none, u)"""
CASES = {
    "embedding": Case(
        "(int64[n] ids) => (float[n] y)",
        "y = Gather(table, ids)",
        [([0, 4, -5],), ([2],)],
        [([1, bad, 1],) for bad in (5, -6, 2**31, 2**32 + 1)] + [([],)],
    ),
    "positions": Case(
        "(float[n] x) => (float[n] y)",
        "s = Size(x) r = Range(zero, s, one) p = Gather(table, r) y = Add(x, p)",
        [([1] * 5,), ([2] * 3,)],
        [([1] * 6,)],
    ),
    "size check": Case(
        "(float[n] x) => (float[k, 2, 1] y)",
        "y = Reshape(x, blocks)",
        [([1, 2],), ([3, 4, 5, 6],)],
        [([1, 2, 3],), ([1],)],
    ),
    "gather": lookup("y = Gather(x, at)", "float[m, 2, 2]"),
    "gather behind a layer": lookup("h = MatMul(x, w) y = Gather(h, at)", "float[m, 2, 2]"),
    "gather elements": lookup("y = GatherElements(x, at)"),
    "gather nd": lookup("y = GatherND(x, at)", "float[m]"),
    "scatter elements": lookup("u = Cast<to = 1>(at) y = ScatterElements(x, at, u)"),
    "scatter nd": lookup(
        "f = Cast<to = 1>(at) u = ReduceSum<keepdims = 0>(f, second) y = ScatterND(x, at, u)"
    ),
    "hash": pair(
        "m = Mul(a, thousand) s = Add(m, b) i = Mod(s, five) y = Gather(table, i)",
        ([100_001, 100_002, 100_003], [1, 2, 3]),
        ([2**29], [1]),
        result="float[n]",
    ),
    "product": pair("y = Mul(a, b)", ([65536], [65536]), ([4097], [4097])),
    "sum": pair("y = Add(a, b)", ([2**31 - 1], [1]), ([WIDE], [2])),
    "quotient": pair("y = Div(a, b)", ([WIDE + 2], [1]), ([1, 2, 3], [1, 0, -1])),
    "remainder": pair("y = Mod(a, b)", ([WIDE + 2], [2]), ([1, 2, 3], [1, 0, -1])),
    "power": pair("e = Abs(b) y = Pow(a, e)", ([3], [17]), ([2], [32])),
    "total": pair(
        "y = ReduceSum(a)", ([2**24, 1, -(2**24)], [0] * 3), ([WIDE, 2], [0, 0]), result="int64[1]"
    ),
    "running total": pair("y = CumSum(a, zero)", ([2**30] * 4, [0] * 4), ([2**23 + 1] * 3, [0] * 3)),
    "comparison": pair("y = Less(a, b)", ([WIDE - 1], [WIDE]), ([2**32], [1]), result="bool[n]"),
    "far bound": pair("m = Less(a, largest) y = Where(m, a, largest)", ([WIDE], [0]), ([2**62], [0])),
    "timestamps": pair(
        "d = Sub(a, b) y = Cast<to = 1>(d)",
        ([1_700_000_001], [1_700_000_000]),
        ([1_700_000_000_001], [5]),
        result="float[n]",
    ),
    "passed through": pair("y = Identity(a)", ([2**40 + 1, WIDE], [0, 0])),
    "bytes": Case(
        "(uint8[n] a) => (uint8[n] y)", "y = Add(a, a)", [([1, 100],), ([127],)], [([1, 200],), ([128],)]
    ),
    "wide constants": Case("(int64[n] i) => (int64[n] y)", "y = Gather(codes, i)", [([0],)], [([1, 2],)]),
    "cast": Case(
        "(float[n] x) => (int64[n] y)", "y = Cast<to = 7>(x)", [([-1.7, 2.7],)], [([3e9, 1],), ([-1e12],)]
    ),
    "index from a layer": floats(
        "h = MatMul(x, w) g = Div(h, x) s = Cos(g) r = Mul(s, x) i = Cast<to = 7>(r) y = Gather(table, i)",
        in_tensorrt=False,
    ),
    "lookup in a loop": scan("e = Gather(table, i) next = Add(h, e)", ([1, 5, 0],), ([2**32],)),
    "lookup in a branch": Case(
        "(int64[n] a) => (float[n] y)",
        """s = Size(a) many = Greater(s, one) y = If<
            then_branch = look () => (float[n] p) { p = Gather(table, a) },
            else_branch = keep () => (float[n] q) { q = Cast<to = 1>(a) }>(many)""",
        [([1, 4],), ([2],)],
        [([1, 5],), ([7],)],
    ),
    "layer": floats(f"z = Identity(x) {LAYER}"),
    "missing values": floats(f"m = IsNaN(x) z = Where(m, none, x) {LAYER}", [[nan, 1], [2, nan]]),
    "unequal to itself": floats(f"m = Equal(x, x) z = Where(m, x, none) {LAYER}", [[nan, 1]]),
    "positive values": floats(f"m = Greater(x, none) z = Where(m, x, none) {LAYER}", [[1, -inf]]),
    "negative values": floats(f"m = Less(x, none) z = Where(m, x, none) {LAYER}", [[-1, inf]]),
    "flags": floats(f"m = GreaterOrEqual(x, none) z = Cast<to = 1>(m) {LAYER}", [[inf, -inf]]),
    "maximum": floats(f"z = Max(x, none) {LAYER}"),
    "clip": floats(f"z = Clip(x, none, none) {LAYER}"),
    "nan_to_num": floats(f"v = Identity(x) {NAN_TO_NUM} {LAYER}", [[nan, inf]]),
    "logarithm": floats(f"z = Log(x) {LAYER}"),
    "logarithm with a floor": floats(f"v = Log(x) z = Max(v, none) {LAYER}", [[0, 1]]),
    "logarithm compared": floats(f"v = Log(x) m = Greater(v, none) z = Where(m, x, none) {LAYER}", [[0, 2]]),
    "logarithm replaced": floats(f"v = Log(x) {NAN_TO_NUM} {LAYER}", [[-1, 2]]),
    "mask": floats(
        "m = IsInf(x) z = Where(m, none, x) h = MatMul(z, w) s = Add(h, x) y = Softmax(s)", [[1, -inf]]
    ),
}
RUNTIMES = [
    "onnxruntime",
    pytest.param("openvino", marks=needs_openvino),
    pytest.param("openvino at fixed shapes", marks=needs_openvino),
    "stand-in for tensorrt",
    pytest.param("tensorrt", marks=needs_gpu),
]


def batch_of(model, call):
    types = (onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in model.graph.input)
    return {x.name: np.array(y, dtype) for x, y, dtype in zip(model.graph.input, call, types, strict=True)}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Opens a case in a runtime, and then spoils and deletes the folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def load(case, runtime, threads, apart=False):
        target = next((name for name in ("openvino", "tensorrt") if name in runtime), "cpu")
        gpu = Gpu(profile=dict.fromkeys("nm", (1, 2, 8))) if target == "tensorrt" else None
        folder = make_result(tmp_path / "result", case.graph, settings=Settings(target=target), gpu=gpu)
        model = onnx_model(case.graph)
        if "fixed" in runtime:
            shapes = {name: x.shape for name, x in batch_of(model, case.good[0]).items()}
            setup = openvino.Setup(fixed=shapes).model_dump_json()
            model.metadata_props.add(key=openvino.SETUP_KEY, value=setup)
        if "stand-in" in runtime:
            (folder / "model.engine").write_bytes(model.SerializeToString())
            monkeypatch.setattr(nvidia, "gpu_name", lambda: "T4")
            monkeypatch.setattr(nvidia, "usable_libraries", lambda: [mock.Mock()])
            monkeypatch.setattr(nvidia, "EngineRunner", CarelessEngine)
        for weight in model.graph.initializer if apart else ():
            weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), weight.name))
        file = folder / "model.onnx"
        onnx.save(model, file, save_as_external_data=apart, location="model.onnx.data", size_threshold=0)
        session = nnexport.load(folder, threads=threads)
        for part in folder.iterdir() if target != "cpu" else ():
            part.write_bytes(bytes(part.stat().st_size))
        shutil.rmtree(folder)
        return session

    return load


def outcome(run, batch, failure):
    try:
        return run(batch)
    except failure:
        return None


def check_calls(session, case, callers):
    """Each call three times in a random order. Answers are compared last, so none may be overwritten."""
    model, options = onnx_model(case.graph), ort.SessionOptions()
    options.log_severity_level = 4
    reference = ort.InferenceSession(model.SerializeToString(), options)
    batches = [batch_of(model, call) for call in (case.good + case.hard) * 3]
    random.Random(callers).shuffle(batches)
    with ThreadPoolExecutor(callers) as pool:
        answers = list(pool.map(lambda x: outcome(lambda x: session(**x)["y"], x, InputError), batches))
    for batch, actual in zip(batches, answers, strict=True):
        expected = outcome(lambda x: reference.run(None, x)[0], batch, Exception)
        assert (actual is None) == (expected is None), batch
        if expected is not None:
            assert not any(np.shares_memory(actual, x) for x in batch.values())
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, err_msg=str(batch), strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, str(batch), strict=True)


@pytest.mark.filterwarnings("ignore::nnexport.progress.FallbackWarning")
@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", CASES)
def test_a_call_is_answered_as_by_onnx_runtime_whatever_came_before(load, name, runtime, threads):
    case = CASES[name]
    if name.startswith("logarithm") and "tensorrt" in runtime:
        pytest.skip("NaN that the model makes from finite inputs is not looked for in an engine")
    session = load(case, runtime, threads)
    for callers in (1, 3):
        check_calls(session, case, callers)
    if case.in_tensorrt or "tensorrt" not in runtime:
        with warnings.catch_warnings(action="error", category=FallbackWarning):
            for call in case.good:
                session(**batch_of(onnx_model(case.graph), call))


@pytest.mark.filterwarnings("ignore::nnexport.progress.FallbackWarning")
@pytest.mark.parametrize("runtime", RUNTIMES[1:])
@pytest.mark.parametrize("name", ["hash", "gather elements", "missing values"])
def test_weights_in_a_file_of_their_own_are_not_read_again(load, name, runtime):
    check_calls(load(CASES[name], runtime, 1, apart=True), CASES[name], 1)


@pytest.mark.parametrize("runtime", RUNTIMES[1:])
def test_integers_that_a_loop_computes_are_left_to_onnx_runtime(load, runtime):
    case = scan("j = Mul(i, i) e = Gather(table, j) next = Add(h, e)", ([65536],), ([2, 1],))
    with pytest.warns(FallbackWarning, match="cannot be checked"):
        check_calls(load(case, runtime, 1), case, 1)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_arrays_that_are_strided_or_read_only_are_read_and_left_alone(load, runtime):
    session, x = load(CASES["layer"], runtime, 1), np.arange(8, dtype=np.float32).reshape(2, 4)
    for view in (x[:, ::2], x[:, :2].T, np.frombuffer(x.tobytes(), np.float32).reshape(4, 2)):
        np.testing.assert_array_equal(session(view)["y"], np.maximum(view @ [[1, -2], [3, 4]], 0))
    np.testing.assert_array_equal(x.ravel(), np.arange(8))


@pytest.mark.filterwarnings("ignore::nnexport.progress.FallbackWarning")
@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
@pytest.mark.parametrize("name", ["embedding", "layer"])
def test_a_provider_on_a_gpu_gets_the_checks_of_an_engine(tmp_path, monkeypatch, name, provider):
    model = onnx_model(CASES[name].graph)
    careless = CarelessEngine(None, model.SerializeToString(), ir.from_proto(model).graph)
    monkeypatch.setattr("nnexport.runtimes.session.OrtRunner", mock.Mock(return_value=careless))
    monkeypatch.setattr("nnexport.runtimes.session.provider_options", mock.Mock(return_value={}))
    check_calls(
        nnexport.load(make_result(tmp_path / "r", CASES[name].graph), provider=provider), CASES[name], 1
    )
