"""Models built as their authors build them: from config objects, for a GPU, and from timm and torchvision."""

import argparse
import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from nnexport.errors import InputError
from nnexport.loading.data.samples import load_samples
from nnexport.loading.model import load_model
from tests.jobs import error, optimize, run_plain
from tests.loading.files import edited, saved

CODE = """
from __future__ import annotations
import argparse, dataclasses
import torch
from torch import nn

@dataclasses.dataclass
class Training:
    rate: float = 0.1
    width: int = 1

@dataclasses.dataclass
class Sizes:
    width: int = 2
    gain: float = 1.0
    bias: bool = True

@dataclasses.dataclass
class Outer:
    sizes: Sizes

class Plain(nn.Module):
    def __init__(self, width, gain=1.0, folder="."):
        super().__init__()
        self.fc, self.gain, self.folder = nn.Linear(4, width), gain, folder

    def forward(self, x):
        return self.fc(x) * self.gain

class Unannotated(Plain):
    def __init__(self, config):
        assert config.bias
        super().__init__(config.width, config.gain)

def annotated(c: Sizes | None = None): return Plain((c or Sizes()).width, (c or Sizes()).gain)
def nested(cfg: Outer): return Plain(cfg.sizes.width, cfg.sizes.gain)
def namespace(args: argparse.Namespace): return Plain(args.width, args.gain)
def by_key(config): return Plain(config["width"], config.get("gain"))
def by_vars(opt): return Plain(**vars(opt))
def any_name(h): return Plain(h.width, h.gain)
def needs_more(config): return Plain(config.width, config.scale)
def broken(width): return Plain(width // 0)
"""
FOR_A_GPU = """
import torch
from torch import nn

torch.cuda.set_device(0)
DEVICE, FLOATS = torch.device("cuda:0"), torch.cuda.FloatTensor
SHIFT = torch.arange(4, device="cuda")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4).cuda(), nn.Linear(4, 4, device=DEVICE).to("cuda")
        self.one, self.where = FLOATS([1.0]), "cuda"

    def forward(self, x):
        y = self.a(x.cuda(non_blocking=True)) + SHIFT.to(0) + torch.ones(x.size(0), 1, device=self.where)
        torch.cuda.synchronize()
        return self.b(y.to(torch.device("cuda")).type(torch.cuda.FloatTensor)).to(device="cuda") + self.one
"""
X = torch.linspace(-1, 1, 12).reshape(3, 4)
SETTINGS = {"width": 6, "gain": 3.0}


@pytest.fixture(autouse=True)
def fc(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("built.py").write_text(CODE)
    yield nn.Linear(4, 6)
    sys.modules.pop("built", None)


def built(fc, name, given=None, trust_pickle=False, **beside):
    torch.save({"model": {f"fc.{key}": x for key, x in fc.state_dict().items()}, **beside}, "m.pt")
    source = load_model("m.pt", code=f"built.py:{name}", args=given, trust_pickle=trust_pickle)
    torch.testing.assert_close(source.module(X), fc(X) * 3)
    return source


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Unannotated", {"config": SETTINGS}),
        ("Unannotated", SETTINGS),
        ("annotated", {"c": SETTINGS}),
        ("nested", {"cfg": {"sizes": SETTINGS}}),
        ("namespace", {"args": SETTINGS}),
        ("by_key", {"config": SETTINGS}),
        ("by_vars", {"opt": SETTINGS}),
        ("any_name", {"h": SETTINGS}),
    ],
)
def test_a_config_object_from_args(fc, name, args):
    built(fc, name, args)


@pytest.mark.parametrize("name", ["Plain", "Unannotated", "annotated", "namespace", "by_key", "any_name"])
@pytest.mark.parametrize(
    "beside",
    [
        {"config": {"width": 6, "gain": 9.0, "rate": 0.5}, "model_args": SETTINGS},
        {"args": argparse.Namespace(epochs=3, out="runs/a", **SETTINGS)},
        {"hyper_parameters": SETTINGS},
        {"cfg": {"model": SETTINGS, "training": {"rate": 0.5}}},
    ],
)
def test_settings_stored_in_the_checkpoint(fc, name, beside):
    assert any("width, gain" in note for note in built(fc, name, **beside).notes)


def test_args_override_what_is_stored_and_stale_settings_are_left(fc):
    built(fc, "Plain", {"gain": 3}, hyper_parameters={"width": 6, "gain": 1})
    built(fc, "Unannotated", {"config": {"gain": 3}}, hyper_parameters={"config": {"width": 6, "gain": 1}})
    notes = built(fc, "Unannotated", SETTINGS, config={"bias": False}).notes
    assert any("Built without the checkpoint's 'config'" in note for note in notes)


def test_a_files_text_reaches_the_constructor_only_with_trust(fc):
    stored = SETTINGS | {"folder": "/some/where"}
    source = built(fc, "Plain", hparams=stored)
    assert source.module.folder == "." and "Did not pass on the stored folder" in source.notes[-1]
    assert built(fc, "Plain", {"folder": "here"}, hparams=stored).module.folder == "here"
    assert built(fc, "Plain", trust_pickle=True, hparams=stored).module.folder == "/some/where"


@pytest.mark.parametrize(
    ("name", "args", "message", "mended"),
    [
        ("Plain", None, """needs width. Add that to `args=`, as JSON: '{"width": ...}'""", SETTINGS),
        ("Plain", {"width": 6, "gian": 3}, "no argument gian. Its arguments are: width, gain", SETTINGS),
        (
            "needs_more",
            {"config": {"width": 6}},
            r"'scale'\) at .*built.py:\d+.*add it",
            {"width": 6, "scale": 3},
        ),
        ("broken", {"width": 6}, r"built.py:\d+ .*The fault is in that code[^-]*$", None),
    ],
)
def test_what_a_failed_build_says(fc, name, args, message, mended):
    with pytest.raises(InputError, match=message):
        built(fc, name, args)
    if mended:
        built(fc, name, mended)


def test_a_package_that_the_code_lacks(fc):
    Path("built.py").write_text("import torch\nimport package_of_nobody\n")
    with pytest.raises(InputError, match=r"built.py:2 .*Install that package"):
        built(fc, "Plain")


def test_code_and_a_checkpoint_from_a_gpu(tmp_path):
    Path("built.py").write_text(FOR_A_GPU)
    layers = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)})
    on_gpu = {"data.pkl": lambda text: text.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0")}
    Path("m.pt").write_bytes(edited(saved(layers.state_dict()), on_gpu))
    result = optimize("m.pt", torch.randn(8, 4), tmp_path, code="built.py:Net", precision="fp32")
    assert error(layers.b(layers.a(X) + torch.arange(4) + 1) + 1, *run_plain(result, x=X)) < 1e-5
    assert torch.cuda.FloatTensor is not torch.FloatTensor


def test_a_label_may_hide_a_method_but_code_may_not(fc):
    fc.type, fc.half, fc.cpu = "models.Dense", False, None
    torch.save(nn.Sequential(fc), "m.pt")
    assert load_model("m.pt").module[0].type == "models.Dense"
    fc.type = torch.relu
    torch.save(nn.Sequential(fc), "m.pt")
    with pytest.raises(InputError, match=r"a replacement for Linear\.type"):
        load_model("m.pt")


class Staged(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gain = nn.Linear(4, 4), 2.0

    @torch.jit.export
    def forward_features(self, x: torch.Tensor, shift: float = 1.0) -> torch.Tensor:
        return self.squash(self.fc(x)) + shift

    def squash(self, x: torch.Tensor) -> torch.Tensor:
        return x.tanh() * self.gain

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.squash(self.forward_features(x, 1.0))


class Around(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.part = part

    def forward(self, x):
        return self.part.forward_features(x, shift=2.0) * self.part.gain + self.part(x)


@pytest.mark.filterwarnings("ignore")
def test_scripted_methods():
    script = torch.jit.script(Staged().eval())
    torch.jit.save(script, "m.pt")
    torch.testing.assert_close(load_model("m.pt").module(X), script(X))
    for model in (Around(script), torch.jit.script(Around(Staged()))):
        torch.testing.assert_close(load_model(model).module(X), model(X))


def same_pictures(model, *args, **flags):
    x, source = torch.randn(1, 3, 64, 64), load_model(*args, **flags)
    torch.testing.assert_close(source.module(x), model.eval()(x))
    return source


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5"])
def test_torchvision(name):
    model = pytest.importorskip("torchvision").models.get_model(name, num_classes=3)
    torch.save(model, "whole.pt")
    torch.save(model.state_dict(), "m.pt")
    same_pictures(model, "whole.pt")
    same_pictures(model, "m.pt", code=f"torchvision.models:{name}", args={"num_classes": 3})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("resnet10t", {}),
        ("mobilenetv3_small_050", {}),
        ("vit_tiny_patch16_224", {"img_size": 64, "depth": 1}),
    ],
)
def test_timm(name, args):
    model = pytest.importorskip("timm").create_model(name, num_classes=3, **args)
    torch.save(model, "whole.pt")
    Path("hub").mkdir()
    safetensors.torch.save_file(model.state_dict(), "hub/model.safetensors")
    config = {"architecture": name, "num_classes": 3, "pretrained_cfg": {"input_size": [3, 64, 64]}}
    Path("hub/config.json").write_text(json.dumps(config | {"model_args": args}))
    same_pictures(model, "whole.pt")
    args = {"model_name": name, "num_classes": 3, **args}
    same_pictures(model, "hub/model.safetensors", code="timm:create_model", args=args)
    assert load_samples(same_pictures(model, "hub"), None).shapes(0) == {"x": (1, 3, 64, 64)}


@pytest.mark.slow
def test_a_zoos_other_code_stays_refused(fc):
    timm = pytest.importorskip("timm")
    for fc.payload in (timm.create_model, timm.models.load_checkpoint, timm.models.PretrainedCfg):
        torch.save(fc, "m.pt")
        with pytest.raises(InputError, match="trust_pickle=True"):
            load_model("m.pt")
