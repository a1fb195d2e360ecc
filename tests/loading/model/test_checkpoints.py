"""Pickles and safetensors, as people save them."""

import argparse
import collections
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

from nnexport.errors import InputError
from nnexport.loading.model import load_model
from nnexport.loading.model.user_code import import_code
from tests.loading.files import Call

BLOCKS = """
import torch
from torch import nn

def swish(x):
    return x * torch.sigmoid(x)

class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc, self.bn, self.act = nn.Linear(4, width), nn.BatchNorm1d(width), swish

    def forward(self, x):
        return self.act(self.bn(self.fc(x)))
"""
NET = """
import dataclasses, enum, functools
import numpy as np, torch
from torch import nn
from user_blocks import Block

class Mode(enum.Enum):
    FAST = 2

@dataclasses.dataclass
class Config:
    mode: Mode
    sizes: set

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.block, self.a, self.b = Block(width), nn.Linear(width, width), nn.Linear(width, width)
        self.b.weight = self.a.weight
        self.block.bn.running_mean.normal_()
        self.config = Config(Mode.FAST, {1})
        self.shift, self.gain = np.arange(width, dtype="f4"), np.float64(3)
        self.acts = [torch.tanh, nn.functional.gelu, functools.partial(nn.functional.elu, alpha=0.5)]
        self.acts.append(self.twice)

    def twice(self, x):
        return x * self.config.mode.value

    def forward(self, x):
        x = self.b(self.a(self.block(x))) * float(self.gain) + torch.from_numpy(self.shift)
        for act in self.acts:
            x = act(x)
        return x

def build(width):
    return Net(width)
"""
X = torch.linspace(-1, 1, 12).reshape(3, 4)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "user_blocks.py").write_text(BLOCKS)
    (tmp_path / "user_net.py").write_text(NET)
    yield
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]


@pytest.fixture
def net():
    return import_code("user_net.py").module.Net().eval()


def same(model, path="m.pt", **flags):
    source = load_model(path, **flags)
    torch.testing.assert_close(source.module(X), model.eval()(X), rtol=0, atol=0)
    return source


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


class AttributeDict(dict):
    pass


SAVERS = {
    "default": torch.save,
    "protocol 5": lambda value, path: torch.save(value, path, pickle_protocol=5),
    "before zip": lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    "pickle.dump": lambda value, path: path.write_bytes(pickle.dumps(value)),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_whole_module_with_its_code(net, saver, tmp_path):
    SAVERS[saver](nn.DataParallel(net).train(), tmp_path / "m.pt")
    source = same(net, code="user_net.py")
    assert source.name == "m"
    assert source.module.a.weight is source.module.b.weight


def test_torchs_own_layers_need_no_flag():
    with pytest.warns(FutureWarning):
        first = nn.utils.weight_norm(nn.Linear(4, 4))
    pruned = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    attention = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu")
    model = nn.Sequential(first, nn.utils.spectral_norm(nn.Linear(4, 4)), pruned, attention, nn.GRUCell(4, 2))
    torch.save(model, "m.pt")
    same(model)


def test_a_compiled_module(net):
    torch.save(torch.compile(net, backend="eager"), "m.pt")
    assert type(same(net, code="user_net.py").module).__name__ == "Net"


@pytest.mark.parametrize("trusted", [False, True])
def test_classes_saved_from_main(net, monkeypatch, trusted):
    with monkeypatch.context() as patch:
        patch.setattr(type(net), "__module__", "__main__")
        patch.setattr(sys.modules["__main__"], "Net", type(net), raising=False)
        net.extra = Call(os.getcwd) if trusted else None
        torch.save(net, "m.pt")
    with pytest.raises(InputError, match=r"__main__\.Net.*code=.FILE\.py.*trust_pickle=True"):
        load_model("m.pt")
    assert same(net, code="user_net.py", trust_pickle=trusted).module.extra == (
        os.getcwd() if trusted else None
    )


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model.", "generator."])
def test_a_state_dict_under_a_prefix(net, prefix):
    torch.save(prefixed(prefix, net), "m.pt")
    same(net, code="user_net.py:Net")


def test_a_wrapper_in_the_middle_and_a_factory_with_arguments():
    net = import_code("user_net.py").module.Net(6)
    net.block = nn.DataParallel(net.block)
    torch.save(net.state_dict(), "m.pt")
    same(net, code="user_net:build", args={"width": 6})
    with pytest.raises(InputError, match=r"Cannot build build.*width.*args="):
        load_model("m.pt", code="user_net.py:build")
    with pytest.raises(InputError, match=r"weight is \[6, 6\] in the file and \[4, 4\]|\[6, 4\] in the file"):
        load_model("m.pt", code="user_net.py:Net")


@pytest.mark.parametrize("trusted", [False, True])
def test_a_trainers_objects_neither_block_the_weights_nor_run(net, trusted):
    optimizer = torch.optim.Adam(net.parameters())
    net(X).sum().backward()
    optimizer.step()
    checkpoint = {
        "state_dict": prefixed("model.", net) | {"loss.pos_weight": torch.ones(1)},
        "optimizer_states": [optimizer.state_dict()],
        "hyper_parameters": AttributeDict(
            args=argparse.Namespace(lr=np.float32(1)), t=collections.deque([1])
        ),
        "callbacks": {AttributeDict: {"best": torch.tensor(float("nan")), "hook": Call(os.mkdir, "ran")}},
        "rng": torch.get_rng_state(),
        "criterion": nn.CrossEntropyLoss(),
    }
    torch.save(checkpoint, "m.ckpt")
    source = same(net, "m.ckpt", code="user_net.py:Net", trust_pickle=trusted)
    assert any("loss.pos_weight" in note for note in source.notes)
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    "layout",
    [
        lambda net, ema: {"model": net.state_dict(), "ema": ema.state_dict()},
        lambda net, ema: {"state_dict": prefixed("model.", net) | prefixed("ema.module.", ema)},
        lambda net, ema: {"model": net, "ema": torch.optim.swa_utils.AveragedModel(ema)},
        lambda net, ema: {"model": net, "ema": ema.state_dict()},
    ],
)
def test_plain_and_averaged_weights_need_a_choice(net, layout):
    ema = type(net)()
    checkpoint = layout(net, ema)
    torch.save(checkpoint, "m.pt")
    code = "user_net.py" if checkpoint.get("model") is net else "user_net.py:Net"
    with pytest.raises(InputError, match=r"model, .*ema.*weights="):
        load_model("m.pt", code=code)
    with pytest.raises(InputError, match="no usable weights named best"):
        load_model("m.pt", code=code, weights="best")
    same(net, code=code, weights="model")
    same(ema, code=code, weights="ema")


def test_equal_copies_are_no_choice(net):
    torch.save({"model": net.state_dict(), "best": prefixed("module.", net)}, "m.pt")
    same(net, code="user_net.py:Net")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_and_safetensors_with_tied_weights(net, dtype):
    safetensors.torch.save_model(net.to(dtype), "m.safetensors")
    torch.save(net, "m.pt")
    net.float()
    for path, code in (("m.safetensors", "user_net.py:Net"), ("m.pt", "user_net.py")):
        assert str(dtype).removeprefix("torch.") in same(net, path, code=code).notes[0]


def test_a_file_saved_on_a_gpu_and_zipped_again(net, monkeypatch):
    net.device = torch.device("cuda")
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    torch.save(net, "gpu.pt")
    with zipfile.ZipFile("gpu.pt") as old, zipfile.ZipFile("m.pt", "w", zipfile.ZIP_DEFLATED) as new:
        assert b"cuda:0" in old.read("gpu/data.pkl")
        for name in old.namelist():
            new.writestr(name, old.read(name))
    for path in ("gpu.pt", "m.pt"):
        assert same(net, path, code="user_net.py").module.device.type == "cpu"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"c.bias": torch.ones(1)}, "no place for c.bias"),
        (lambda state: {"w": torch.ones(1)}, "the file lacks block.fc.weight.*no place for w"),
        (lambda state: state | {"b.weight": torch.ones(4, 4)}, "ties a.weight, b.weight"),
        (lambda state: state | {"a.bias": torch.ones(4, dtype=torch.int8)}, "already quantized"),
        (lambda s: {f"body.{k}": v for k, v in s.items()} | {"head.w": X}, "head.w.*weights=.body"),
    ],
)
def test_keys_that_do_not_match(net, change, message):
    torch.save(change(net.state_dict()), "m.pt")
    with pytest.raises(InputError, match=message):
        load_model("m.pt", code="user_net.py:Net")


@pytest.mark.parametrize(("code", "line"), [(None, "model.py:MyModel"), ("user_net.py", "user_net.py:Net")])
def test_a_bare_state_dict_shows_the_line_to_type(net, code, line):
    torch.save(net.state_dict(), "my net.pt")
    with pytest.raises(InputError, match=f'code="{line}"'):
        load_model("my net.pt", code=code)


@pytest.mark.parametrize(
    ("payload", "named"),
    [
        (Call(os.mkdir, "ran"), "mkdir"),
        (Call(eval, "open('ran', 'w')"), "builtins.eval"),
        (Call(nn.Linear, 10**6, 10**6), "a call of torch.nn.modules.linear.Linear"),
        (Call(getattr, nn.Linear, "__init__"), "the attribute __init__"),
        (torch.from_file, "torch.from_file"),
        (torch.load, "torch.serialization.load"),
        (np.array([None]), "numpy array of objects"),
    ],
)
def test_code_inside_a_model_is_named_and_not_run(payload, named):
    model = nn.Linear(4, 4)
    model.payload = payload
    torch.save(model, "m.pt")
    for code in (None, "user_net.py"):
        with pytest.raises(InputError, match=f"{named}.*trust_pickle=True"):
            load_model("m.pt", code=code)
    assert not os.path.exists("ran")


def test_a_file_that_is_only_code():
    torch.save(Call(os.mkdir, "ran"), "m.pt")
    with pytest.raises(InputError, match=r"mkdir.*trust_pickle=True"):
        load_model("m.pt")
    assert not os.path.exists("ran")


def test_a_traced_fx_module_needs_trust():
    model = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 2)))
    torch.save(model, "m.pt")
    with pytest.raises(InputError, match="trust_pickle=True"):
        load_model("m.pt")
    same(model, trust_pickle=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"hello", "not a PyTorch model"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"\x80\x02garbage", "truncated or damaged"),
        (pickle.dumps([1, 2]), "no model"),
    ],
)
def test_files_that_are_not_models(tmp_path, content, message):
    (tmp_path / "m.pt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_model("m.pt")


@pytest.mark.parametrize("saver", [*SAVERS.values(), safetensors.torch.save_file])
def test_a_truncated_file(saver, tmp_path):
    path = tmp_path / "m.pt"
    saver(nn.Linear(32, 32).state_dict(), path)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(InputError, match="truncated"):
        load_model(path)


def test_a_checkpoint_nested_too_deeply():
    value = {"w": X}
    for _ in range(80):
        value = {"a": value}
    torch.save(value, "m.pt")
    with pytest.raises(InputError, match="64 levels"):
        load_model("m.pt")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"code": "absent.py"}, "no such file"),
        ({"code": "user_net.py:Nett"}, "nothing named Nett.*Net"),
        ({"code": "user_exits.py"}, "SystemExit.*__main__"),
        ({"code": "user_net.py", "args": {"a": 1}}, "FILE.py:NAME"),
        ({"code": "user_net.py:Net", "args": [1]}, "JSON object"),
    ],
)
def test_mistakes_in_the_flags(net, tmp_path, flags, message):
    (tmp_path / "user_exits.py").write_text("raise SystemExit(2)")
    torch.save(net.state_dict(), "m.pt")
    with pytest.raises(InputError, match=message):
        load_model("m.pt", **flags)


def test_a_sparse_weight_is_not_called_missing():
    model = nn.Linear(4, 4)
    torch.save(model.state_dict() | {"weight": model.weight.detach().to_sparse()}, "m.pt")
    with pytest.raises(InputError, match=r"sparse.*trust_pickle=True"):
        load_model("m.pt", code="torch.nn:Linear", args={"in_features": 4, "out_features": 4})


def test_our_own_models_need_no_flag():
    from nnexport import models

    model = nn.Sequential(models.Linear(4, 4), models.LayerNorm(4))
    torch.save(model, "m.pt")
    same(model)
