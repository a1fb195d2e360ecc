"""Models saved as graphs: torch.export programs and TorchScript."""

import copy
import inspect
import json
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim

from nnexport.errors import InputError
from nnexport.loading.model import describe, load_model
from nnexport.tensors import TensorSpec
from tests.loading import files

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|LeafSpec)", "ignore::torch.jit.TracerWarning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(0.5))
        self.fc = nn.Linear(4, 4)
        self.stem[1].running_mean.normal_()

    def forward(self, image):
        x = self.stem(image)
        x = x.reshape(x.size(0), 4, x.size(2) * x.size(3)).mean(2)
        return self.fc(self.fc(x) / 2)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, ids):
        x = self.block(self.lstm(self.embed(ids))[0])
        for _ in range(2):
            x = x + 1
        return x[:, -1]


CALLS = [("stem.0", "Conv2d"), ("stem.1", "BatchNorm2d"), ("stem.2", "ReLU"), ("stem.3", "Dropout")]
CALLS += [("stem", "Sequential"), ("fc", "Linear"), ("fc", "Linear"), ("", "Net")]


def export(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=({0: Dim.DYNAMIC},))


def save(kind, model, x, path):
    if kind == "exported":
        torch.export.save(export(model, x), path)
    else:
        torch.jit.save(
            torch.jit.script(model) if kind == "scripted" else torch.jit.trace(model, x, check_trace=False),
            path,
        )
    return path


def watch(model):
    calls = []
    for path, module in model.named_modules():
        module.register_forward_hook(lambda m, _, y, path=path: calls.append((describe(m, path), y)))
    return calls


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", ["exported", "scripted", "traced"])
def test_a_graph_becomes_an_ordinary_module_in_eval_mode(kind, training, tmp_path):
    model, x = Net().train(training), torch.randn(2, 3, 6, 6)
    module = load_model(save(kind, model, x, tmp_path / "net.pt2")).module
    model.eval()
    assert list(inspect.signature(module.forward).parameters) == ["image"]
    before = copy.deepcopy(module.state_dict())
    calls, expected, other = watch(module), watch(model), torch.randn(5, 3, 6, 6)
    torch.testing.assert_close(module(image=other), model(other))
    torch.testing.assert_close(module.state_dict(), before)
    assert [name for name, _ in calls] == CALLS
    torch.testing.assert_close([y for _, y in calls], [y for _, y in expected])

    calls.clear()
    program = export(module, x)
    assert [name for name, _ in calls] == CALLS
    assert program.graph.find_nodes(op="call_function", target=torch.ops.aten.conv2d.default)
    torch.testing.assert_close(program.module()(other), model(other))


@pytest.mark.parametrize("kind", ["scripted", "traced"])
def test_torchscript_with_recurrence_and_attention(kind, tmp_path, request):
    if torch.__version__ < "2.12" and kind == "scripted":
        request.applymarker(pytest.mark.xfail(reason="torch.export lacks the fused encoder", strict=True))
    model, ids, other = Reader().eval(), torch.randint(9, (2, 3)), torch.randint(9, (4, 3))
    module = load_model(save(kind, model, ids, tmp_path / "reader.pt")).module
    torch.testing.assert_close(export(module, ids).module()(other), model(other))


@pytest.mark.parametrize("kind", ["exported", "traced"])
def test_a_half_precision_graph_runs_in_float32(kind, tmp_path):
    model, x = Net().eval().half(), torch.randn(2, 3, 6, 6)
    module = load_model(save(kind, model, x.half(), tmp_path / "net.pt2")).module
    torch.testing.assert_close(module(x), model.float()(x))


def test_a_decomposed_program_in_training_mode():
    model, x = Net(), torch.randn(2, 3, 6, 6)
    source = load_model(export(model, x).run_decompositions())
    torch.testing.assert_close(source.module(x), model.eval()(x))
    assert source.name == "Net"
    assert any("training mode" in note for note in source.notes)


def test_a_program_declares_its_nested_inputs(tmp_path):
    class Step(nn.Module):
        def forward(self, x, state, scale, *, extra):
            with torch.no_grad():
                y = x * scale + state[0]
            y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
            return {"y": y, "state": (state[1] + extra["ids"], None)}

    def inputs(n):
        return (torch.randn(n, 3), (torch.randn(n, 3), torch.randn(2)), 2), {
            "extra": {"ids": torch.arange(2)}
        }

    batch = {0: Dim("n")}
    shapes = {"x": batch, "state": (batch, None), "scale": None, "extra": {"ids": None}}
    torch.export.save(torch.export.export(Step(), *inputs(4), dynamic_shapes=shapes), tmp_path / "step.pt2")
    source = load_model(tmp_path / "step.pt2")
    assert source.declared == [
        TensorSpec("x", ("batch", 3), "float32"),
        TensorSpec("state_0", ("batch", 3), "float32"),
        TensorSpec("state_1", (2,), "float32"),
        TensorSpec("extra_ids", (2,), "int64"),
    ]
    args, kwargs = inputs(7)
    again = torch.export.export(source.module, args[:2], kwargs).module()
    for module in (source.module, again):
        torch.testing.assert_close(module(*args[:2], **kwargs), Step()(*args, **kwargs))


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    model = nn.Sequential(nn.Linear(2, 2))
    return model, save("exported", model, torch.randn(3, 2), tmp_path_factory.mktemp("pt2") / "linear.pt2")


def edited(original, path, edits):
    path.write_bytes(files.edited(original.read_bytes(), edits))
    return path


def test_a_program_saved_on_a_gpu_with_foreign_samples_and_guards(linear, tmp_path):
    def on_gpu(data):
        assert b'"cpu"' in data
        return data.replace(b'"cpu"', b'"cuda"')

    mark = tmp_path / "ran"
    edits = {
        "model.json": lambda d: json.dumps(json.loads(on_gpu(d)) | {"guards_code": [f"open('{mark}','w')"]}),
        "weights_config.json": on_gpu,
        "sample_inputs/model.pt": lambda _: pickle.dumps(files.touch(mark)),
    }
    x = torch.randn(3, 2)
    torch.testing.assert_close(
        load_model(edited(linear[1], tmp_path / "m.pt2", edits)).module(x), linear[0](x)
    )
    assert not mark.exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"expr_str": "', "\"expr_str\": \"open('MARK','w') and ", "the expression"),
        ('"expr_str": "', '"expr_str": "Max(\'open(chr(120))\', 1) + ', "the expression"),
        ("torch.ops.aten.linear.default", "torch.os.mkdir", "the operator torch.os.mkdir"),
        ("torch.ops.aten.linear.default", "torch.ops.aten.from_file.default", "from_file"),
        ('"input"', "\"input=open('MARK','w')\"", "the name"),
    ],
)
def test_code_in_a_program_is_refused(linear, tmp_path, old, new, cause):
    new = new.replace("MARK", str(tmp_path / "ran"))
    path = edited(linear[1], tmp_path / "m.pt2", {"model.json": lambda d: d.decode().replace(old, new)})
    with pytest.raises(InputError, match=f"{cause}.*trust_pickle=True"):
        load_model(path)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_among_a_programs_weights_is_refused(linear, tmp_path):
    edits = {
        "weights_config.json": lambda d: d.replace(b'"use_pickle": false', b'"use_pickle": true', 1),
        "weight_0": lambda _: pickle.dumps(files.touch(tmp_path / "ran")),
    }
    with pytest.raises(InputError, match="a pickled object"):
        load_model(edited(linear[1], tmp_path / "m.pt2", edits))
    assert not (tmp_path / "ran").exists()


class Restores(nn.Module):
    def forward(self, x):
        return x + 1

    @torch.jit.export
    def __getstate__(self):
        return (self.training,)

    @torch.jit.export
    def __setstate__(self, state: tuple[bool]):
        self.training = state[0]


class ReadsAFile(nn.Module):
    def forward(self, x):
        return x + torch.from_file("absent", False, 1)


@pytest.mark.parametrize(("kind", "cause"), [(Restores, "__setstate__"), (ReadsAFile, "aten::from_file")])
def test_torchscript_that_does_more_than_compute_needs_trust(kind, cause, tmp_path):
    path = save("scripted", kind(), None, tmp_path / "m.pt")
    with pytest.raises(InputError, match=f"{cause}.*trust_pickle=True"):
        load_model(path)
    assert describe(load_model(path, trust_pickle=True).module, "") == ("", kind.__name__)


def test_a_scripted_part_of_an_ordinary_module():
    net, x = Net(), torch.randn(2, 3, 6, 6)
    module = load_model(nn.Sequential(torch.jit.script(net))).module
    calls = watch(module)
    torch.testing.assert_close(module(x), net.eval()(x))
    assert calls[0][0] == ("0.stem.0", "Conv2d")


def test_norms_without_running_statistics_keep_using_the_batchs():
    model = nn.Sequential(nn.InstanceNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False)).eval()
    x = torch.randn(3, 2, 5)
    program = export(model, x)
    for source in (load_model(program), load_model(program.run_decompositions())):
        torch.testing.assert_close(source.module(x), model(x))
        assert not source.notes
    for other in (torch.jit.script(model), program.module()):
        torch.testing.assert_close(load_model(other).module(x), model(x))
