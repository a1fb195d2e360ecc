"""Which engine is loaded, and what ONNX Runtime's providers are told. The GPU is a stand-in."""

from pathlib import Path
from unittest import mock

import onnxruntime as ort
import pytest

import nnexport
from nnexport.errors import InputError
from nnexport.progress import FallbackWarning
from nnexport.results.records import Engine, Gpu, Input, Settings
from nnexport.runtimes import engines
from nnexport.runtimes import tensorrt as nvidia
from nnexport.runtimes.onnxruntime import PROVIDERS
from tests.runtimes.results import DOUBLE, make_result

pytestmark = pytest.mark.filterwarnings("error::nnexport.progress.FallbackWarning")

TRIPLE = DOUBLE.replace("Add(x, x)", "Sum(x, x, x)")
GRID = '(float[1,1,2,2] x) => (float[1,1,1,2] y) { y = GridSample<mode = "linear">(x, x) }'


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def result(folder, graph=DOUBLE, engine=None):
    built = Engine(library=nvidia.RTX, version="1.7", device=None)
    make_result(
        folder,
        graph,
        settings=Settings(target="tensorrt"),
        inputs=[Input(name="x", shape=["batch", 3], dtype="float32")],
        gpu=Gpu(profile={"batch": (1, 8, 32)}, engine=built),
    )
    if engine:
        (folder / "model.engine").write_text(engine)
    return folder


@pytest.fixture
def server(monkeypatch):
    """A machine with TensorRT alone, which loads only its own engines. It gives the mock of its builder."""
    library = mock.Mock(**{"first_error.return_value": "another library's"})

    def runner(_library, engine, _graph):
        if not engine.startswith(b"own"):
            raise InputError("refused")
        return mock.Mock(inputs=[], outputs=engine)

    monkeypatch.setattr(nvidia, "gpu_name", lambda: "T4")
    monkeypatch.setattr(nvidia, "library", lambda name: library if name == nvidia.FULL else None)
    monkeypatch.setattr(nvidia, "EngineRunner", runner)
    monkeypatch.setattr(engines, "build_engine", build := mock.Mock(return_value=b"own, new"))
    return build


def test_an_engine_from_trtexec_is_loaded_whatever_the_report_lists(server, tmp_path):
    assert nnexport.load(result(tmp_path / "r", engine="own, by trtexec")).outputs == b"own, by trtexec"
    assert not server.called


@pytest.mark.parametrize(
    ("engine", "cause"), [(None, "has no engine"), ("other", "tensorrt-rtx 1.7, does not")]
)
def test_an_engine_is_built_once_and_kept_outside_the_folder(server, tmp_path, engine, cause):
    folder = result(tmp_path / "r", engine=engine)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.warns(FallbackWarning, match=cause):
        assert nnexport.load(folder).outputs == b"own, new"
    assert nnexport.load(folder).outputs == b"own, new"
    assert server.call_count == 1 and server.call_args.args[3] == {"batch": (1, 8, 32)}
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    with pytest.warns(FallbackWarning, match="builds one"):  # another model in the same place
        nnexport.load(result(folder, TRIPLE))
    assert server.call_count == 2


def test_an_engine_that_cannot_be_kept_still_runs(server, tmp_path, cache):
    cache.write_text("not a folder")
    with pytest.warns(FallbackWarning) as caught:
        assert nnexport.load(result(tmp_path / "r")).outputs == b"own, new"
    assert "cannot be kept" in str(caught[-1].message)


def test_no_engine_is_built_from_a_file_that_tensorrt_would_misread(server, tmp_path):
    with pytest.raises(InputError, match="nearest pixel"):
        nnexport.load(result(tmp_path / "r", GRID))


@pytest.mark.skipif(not nvidia.library(nvidia.RTX), reason="needs tensorrt-rtx")
def test_the_real_runtime_refuses_a_damaged_engine_and_the_real_builder_replaces_it(
    tmp_path, cache, monkeypatch
):
    monkeypatch.setattr(nvidia.EngineRunner, "__init__", only_damaged(nvidia.EngineRunner.__init__))
    folder = result(tmp_path / "r", engine="damaged" * 99)
    with pytest.warns(FallbackWarning, match="does not load here"):
        engines.open_engine(folder, Gpu(profile={"batch": (1, 8, 32)}))
    (kept,) = cache.glob("nnexport/*/*")
    assert kept.name == "model.engine" and kept.stat().st_size > 1000


def only_damaged(load):
    """A sound engine would need a GPU."""
    return lambda self, library, engine, graph: (
        load(self, library, engine, graph)
        if bytes(engine).startswith(b"damaged")
        else vars(self).update(inputs=[], outputs=[])
    )


def test_plugins_are_registered_with_the_library(monkeypatch):
    module = mock.Mock(ILogger=object, __version__="10.16")
    monkeypatch.setattr(nvidia, "importlib", mock.Mock(**{"import_module.return_value": module}))
    library = nvidia.Library(nvidia.FULL)
    module.init_libnvinfer_plugins.assert_called_once_with(library.logger, "")


@pytest.fixture
def options(monkeypatch):
    """Loads a folder with a provider, and returns what each provider is given."""
    every = PROVIDERS["tensorrt"]
    session = mock.Mock(**{f"get_{x}.return_value": [] for x in ("inputs", "outputs")})
    session.get_providers.return_value = every
    monkeypatch.setattr(ort, "get_available_providers", lambda: every)
    monkeypatch.setattr(ort, "InferenceSession", start := mock.Mock(return_value=session))

    def load(folder, provider):
        nnexport.load(folder, provider=provider)
        return dict(zip(*start.call_args.args[2:], strict=True))

    return load


def test_cuda_computes_without_tf32(options, tmp_path):
    for provider in ("cuda", "tensorrt"):
        assert options(result(tmp_path / "r"), provider)["CUDAExecutionProvider"] == {"use_tf32": "0"}


def test_the_tensorrt_provider_gets_the_profile_and_a_cache_for_this_file_alone(options, tmp_path, cache):
    first, again, other = (
        options(result(tmp_path / "r", graph), "tensorrt")["TensorrtExecutionProvider"]
        for graph in (DOUBLE, DOUBLE, TRIPLE)
    )
    assert first == again != other
    folder = Path(first.pop("trt_engine_cache_path"))
    assert folder.is_dir() and folder.is_relative_to(cache)
    assert first == {
        "trt_profile_min_shapes": "x:1x3",
        "trt_profile_opt_shapes": "x:8x3",
        "trt_profile_max_shapes": "x:32x3",
        "trt_engine_cache_enable": "True",
    }


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_a_file_for_the_cpu_on_a_gpu_names_the_right_target(options, tmp_path, provider):
    with pytest.warns(FallbackWarning, match="target=.tensorrt"):
        options(make_result(tmp_path / "r"), provider)
