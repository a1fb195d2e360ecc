"""Each refusal names the user's line and a step. Here that step is taken, and gives a right result."""

import math
import os
import re

import numpy as np
import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization

import nnexport
from nnexport import InputError
from nnexport.graph import decompositions
from tests.jobs import ALL_INT8, error, optimize, run_plain
from tests.support import Net, mostly_slow

HERE = r"test_remedies\.py:\d+"


def net(forward):
    return Net(forward, fc=nn.Linear(4, 4)).eval()


def succeeds(model, data, folder, x=None):
    x = torch.randn(5, 4) if x is None else x
    result = optimize(model, data, folder, precision="fp32")
    assert result.report.ok
    for signed in (x, -x):  # both sides of a branch on the sum
        assert error(model(signed), *run_plain(result, x=signed)) < 1e-5


def counted(number):
    def forward(m, x):
        index = x.argmax(1)
        return x.new_zeros(number(index.max()) + 1, 4).index_add(0, index, m.fc(x))

    return forward


def export_branch(always):
    def forward(m, x):
        if always or torch.onnx.is_in_onnx_export():
            return m.fc(x)
        return m.fc(x).relu() if x.sum() > -1e9 else x

    return forward


# What is refused, words of the advice, and the code after following it.
REMEDIES = {
    "where": (
        lambda m, x: m.fc(x) if x.sum() > 0 else x,
        "torch.where",
        lambda m, x: torch.where(x.sum() > 0, m.fc(x), x),
    ),
    "cond": (
        lambda m, x: m.fc(x) if x.sum() > 0 else -x,
        "torch.cond",
        lambda m, x: torch.cond(x.sum() > 0, m.fc, lambda x: -x, (x,)),
    ),
    "item": (counted(int), r"`t.item\(\)` in place of `int", counted(torch.Tensor.item)),
    "NumPy": (
        lambda m, x: m.fc(torch.from_numpy(np.tanh(x.numpy()))),
        "Use torch operations",
        lambda m, x: m.fc(torch.tanh(x)),
    ),
    "memory": (lambda m, x: m.fc(x) * (x.data_ptr() > 0), "in torch operations", lambda m, x: m.fc(x)),
    "dropout": (
        lambda m, x: F.dropout(m.fc(x)),
        "training=self.training",
        lambda m, x: F.dropout(m.fc(x), training=m.training),
    ),
    "sampling": (
        lambda m, x: D.Normal(m.fc(x), 1.0).rsample(),
        "distribution's mean",
        lambda m, x: D.Normal(m.fc(x), 1.0).mean,
    ),
    "no translation": (
        lambda m, x: torch.linalg.cholesky(m.fc(x).exp().diag_embed()),
        "linalg_cholesky.*other operations",
        lambda m, x: m.fc(x).exp().sqrt().diag_embed(),
    ),
    "export branch": (export_branch(False), "always take it", export_branch(True)),
}


@pytest.mark.parametrize("name", mostly_slow(REMEDIES, ["no translation"]))
def test_refused_code_exports_after_the_advised_change(name, tmp_path, capsys):
    refused, advice, changed = REMEDIES[name]
    data = torch.randn(8, 4)
    with pytest.raises(InputError, match=f"(?s){advice}") as refusal:
        optimize(net(refused), data, tmp_path)
    assert re.search(HERE, str(refusal.value)) and "sample" not in str(refusal.value).split("\n")[-1].split()
    assert "def forward" not in capsys.readouterr().err
    succeeds(net(changed), data, tmp_path)


def test_a_fixed_axis_names_the_file_but_not_its_folder(tmp_path):
    model = net(lambda m, x: m.fc(x[:, :4]) * int(x.shape[1]))
    result = optimize(model, torch.randn(8, 8), tmp_path, input="x=batch,width", precision="fp32")
    assert re.search(f" at {HERE} ", result.report.inputs[0].fixed[1])
    for file in ("report.json", "report.html"):
        assert os.path.dirname(__file__) not in (result.path / file).read_text("utf-8")


@pytest.mark.slow
def test_samples_on_both_sides_of_a_branch_on_size(tmp_path):
    data = [torch.randn(4, length, 4) for length in (3, 9)]
    with pytest.raises(InputError, match=r"write the branch with torch\.cond"):
        optimize(net(lambda m, x: m.fc(x) if x.shape[1] > 5 else -x), data, tmp_path)
    model = net(lambda m, x: torch.cond(x.shape[1] > 5, m.fc, torch.neg, (x,)))
    result = optimize(model, data, tmp_path)
    for x in (torch.randn(2, 4, 4), torch.randn(2, 12, 4)):
        assert error(model(x), *run_plain(result, x=x)) < 0.05


@pytest.mark.slow
def test_state_becomes_an_input_and_an_output(tmp_path):
    class Explicit(Net):
        def forward(self, x, last):
            return self.fc(x) + last, x

    def hidden(m, x):
        y, m.last = m.fc(x) + getattr(m, "last", 0), x
        return y

    x, last = torch.randn(2, 8, 4)
    with pytest.raises(InputError, match=r"def forward\(self, x, last\)"):
        optimize(net(hidden), x, tmp_path)
    model = Explicit(None, fc=nn.Linear(4, 4)).eval()
    result = optimize(model, {"x": x, "last": last}, tmp_path, precision="fp32")
    assert error(model(last, x)[0], run_plain(result, x=last, last=x)[0]) < 1e-5


@pytest.mark.slow
def test_a_returned_distribution(tmp_path):
    data = torch.randn(8, 4)
    with pytest.raises(InputError, match=r"only a Categorical.*`logits`"):
        optimize(net(lambda m, x: D.Categorical(logits=m.fc(x))), data, tmp_path)
    succeeds(net(lambda m, x: D.Categorical(logits=m.fc(x)).logits), data, tmp_path)


@pytest.mark.slow
def test_samples_of_several_lengths_are_not_blamed_for_a_missing_translation(tmp_path):
    with pytest.raises(InputError, match=f"^ONNX cannot express aten.linalg_matrix_exp.default at {HERE}"):
        optimize(
            net(lambda m, x: torch.linalg.matrix_exp(m.fc(x).mT @ x)),
            [torch.randn(2, n, 4) for n in (5, 6)],
            tmp_path,
        )


@pytest.mark.slow
@pytest.mark.parametrize("last", [torch.tanh, lambda y: y.argmax(1) + 1])
def test_nan_that_the_model_does_not_replace(last, tmp_path):
    data = torch.randn(8, 4)
    data[5, 1] = math.nan
    with pytest.raises(InputError, match=r"NaN in sample 5 .*`x.nan_to_num\(0, 0, 0\)`"):
        optimize(net(lambda m, x: last(m.fc(x))), data, tmp_path)
    succeeds(net(lambda m, x: last(m.fc(x.nan_to_num(0, 0, 0)))), data, tmp_path, data[3:])


@pytest.mark.slow
def test_code_that_acts_differently_in_a_trace(tmp_path):
    data, model = torch.randn(8, 4), net(lambda m, x: m.fc(x) + torch.compiler.is_exporting())
    with pytest.warns(nnexport.DriftWarning):
        report = optimize(model, data, tmp_path).report
    assert "is_exporting" in report.warnings[0] and not report.advice
    succeeds(net(lambda m, x: m.fc(x)), data, tmp_path)


@pytest.mark.slow
def test_a_wrong_translation_is_traced_to_its_line(tmp_path, monkeypatch):
    def forward(m, x):
        angle = torch.atan2(x.round().abs(), x.flip(1) - 0.5)
        return m.fc(angle).tanh()

    monkeypatch.delitem(decompositions.DECOMPOSITIONS, torch.ops.aten.atan2.default)
    with pytest.warns(nnexport.DriftWarning):
        report = optimize(net(forward), torch.randn(8, 4) / 4, tmp_path).report
    assert re.search(rf"aten.atan2.default at {HERE} \(`angle = ", report.warnings[0])


def convolutions():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)
    return nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())


def prepared():
    model = quantization.fuse_modules_qat(convolutions(), [["1", "2", "3"]])
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("saved", mostly_slow([False, True], [False]))
def test_quantization_aware_training(saved, tmp_path):
    model, data, file = prepared(), torch.randn(32, 3, 8, 8), tmp_path / "weights.pt"
    model(data)

    def attempt(code="prepared"):
        torch.save(model.eval().state_dict(), file)
        given = {"model": file, "code": f"{__file__}:{code}"} if saved else {"model": model}
        return optimize(data=data, folder=tmp_path, skip=ALL_INT8, **given)

    if saved:
        with pytest.raises(InputError, match=r"`code=` name a function.*prepare_qat.*disable_fake_quant"):
            attempt("convolutions")
    with pytest.raises(InputError, match=r"quantization-aware training.*disable_fake_quant"):
        attempt()
    model.apply(quantization.disable_fake_quant)
    result, x = attempt(), torch.randn(2, 3, 9, 7)
    assert result.report.precision == "int8" and error(model(x), *run_plain(result, input=x)) < 0.05
