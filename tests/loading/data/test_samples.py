"""Users' data is matched to forward, split into samples, and checked."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nnexport.errors import InputError
from nnexport.loading.data.samples import load_samples
from nnexport.loading.model import Source
from nnexport.tensors import TensorSpec


def model(forward, **layers):
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, layer in layers.items():
        setattr(module, name, layer)
    return module


def load(module, data, *inputs, declared=None):
    return load_samples(Source(module.eval(), "model", declared), data, inputs)


def assert_holds(samples, **expected):
    stacked = samples.stack(range(len(samples)))
    assert list(stacked) == list(expected)
    for name, tensor in expected.items():
        np.testing.assert_array_equal(stacked[name], tensor.numpy(), strict=True)


def cnn():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def text_model():
    def forward(self, ids=None, mask=None, labels=None, **kwargs):
        states = self.table(ids) if mask is None else self.table(ids) * mask[..., None]
        return states.sum(1) if labels is None else states.sum()

    return model(forward, table=nn.Embedding(50, 4))


FORMS = {
    "tensor": lambda x, y: x,
    "float64 array": lambda x, y: x.double().numpy(),
    "lone key": lambda x, y: {"images": x, "targets": y},
    "own key": lambda x, y: {"input": x, "input_lengths": y, "paths": ["a"] * 6},
    "tuple": lambda x, y: (x, y),
    "batches": lambda x, y: [x[:1], x[1:4], x[4:]],
    "unbatched samples": lambda x, y: list(x),
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), batch_size=4),
    "loader of single samples": lambda x, y: DataLoader(TensorDataset(x, y)),
    "dataset": lambda x, y: TensorDataset(x, y),
    "generator that reuses its buffer": lambda x, y: map(torch.empty(2, 3, 8, 8).copy_, x.split(2)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(form):
    x = torch.randn(6, 3, 8, 8)
    samples = load(cnn(), FORMS[form](x, torch.arange(6)))
    assert (samples.batch_axes, samples.specs, samples.synthetic) == ({"input": 0}, None, False)
    assert samples.shapes(5) == {"input": (1, 3, 8, 8)}
    samples[0]["input"][:] = 0  # a sample is the caller's own copy
    assert_holds(samples, input=x)
    np.testing.assert_array_equal(samples.stack([4, 4, 1])["input"], x[[4, 4, 1]])


def test_a_ragged_folder(tmp_path):
    batches = [torch.randint(50, (rows, length)) for rows, length in ((2, 5), (1, 9), (3, 3))]
    for index, ids in enumerate(batches):
        np.savez(tmp_path / f"{index}.npz", mask=np.ones(ids.shape, int), ids=ids.numpy().astype(np.uint16))
    samples = load(text_model(), tmp_path, "ids=batch,time")
    assert [samples.shapes(i)["mask"][1] for i in range(len(samples))] == [5, 5, 9, 3, 3, 3]
    np.testing.assert_array_equal(samples[4]["ids"], batches[2][1:2], strict=True)
    assert samples.specs == [("ids", ("batch", "time"), "int64")]


@pytest.mark.parametrize(("steps", "rows"), [(5, 3), (3, 3), (5, 1)])
def test_time_major_input_and_state(steps, rows):
    x, h, c = torch.randn(steps, rows, 4), torch.randn(3, rows, 8), torch.randn(3, rows, 8)
    samples = load(nn.LSTM(4, 8, 3), [(x, (h, c))])
    assert samples.batch_axes == {"input": 1, "hx_0": 1, "hx_1": 1}
    assert_holds(samples, input=x, hx_0=h, hx_1=c)


def test_batch_first_input_with_state_by_flat_keys():
    x, h, c = torch.randn(2, 2, 4), torch.randn(2, 2, 8), torch.randn(2, 2, 8)
    samples = load(nn.LSTM(4, 8, 2, batch_first=True), {"hx_1": c, "hx_0": h, "input": x})
    assert samples.batch_axes == {"input": 0, "hx_0": 1, "hx_1": 1}
    assert samples.binding.paths == {"input": ("input",), "hx_0": ("hx", 0), "hx_1": ("hx", 1)}


def test_a_shared_additive_mask():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    x, mask = torch.randn(5, 5, 8), nn.Transformer.generate_square_subsequent_mask(5)
    samples = load(layer, {"src": x, "src_mask": mask})
    assert samples.batch_axes == {"src": 0}
    assert_holds(samples, src=x, src_mask=mask)


@pytest.mark.parametrize(
    "finish",
    [lambda y: y.flatten(0, 1), lambda y: y.sum((1, 2)).squeeze(), lambda y: {"y": y, "penalty": y.mean()}],
)
def test_rows_are_found_in_reshaped_outputs(finish):
    module = model(lambda self, x: finish(self.fc(x).cumsum(1)), fc=nn.Linear(4, 2))
    assert load(module, torch.randn(6, 5, 4)).batch_axes == {"x": 0}


@pytest.mark.parametrize(
    ("forward", "rows"),
    [
        (lambda self, x: self.fc(x - x.mean(0)), 4),
        (lambda self, x: self.fc(x - x.mean(0)).masked_fill(torch.tensor([True, False]), -1e9), 4),
        (lambda self, x: self.fc(x.view(1, 6)), 1),
        (lambda self, x: self.fc(x.view(8, 6)), 8),
    ],
)
def test_rows_that_cannot_be_separated_stay_in_batches(forward, rows):
    x = torch.randn(32, 6)
    samples = load(model(forward, fc=nn.Linear(6, 2)), x)
    assert (samples.batch_axes, len(samples)) == ({}, 32 // rows)
    np.testing.assert_array_equal(samples[1]["x"], x[rows : 2 * rows])


def test_a_declared_batch_size_cuts_the_rows():
    samples = load(cnn(), torch.randn(7, 3, 8, 8), declared=[TensorSpec("input", (2, 3, 8, 8), "float32")])
    assert (len(samples), samples.batch_axes, samples[2]["input"].shape) == (3, {}, (2, 3, 8, 8))
    assert "Left out 1 " in samples.notes[-1]


def test_labels_never_reach_the_model_unasked():
    ids, labels = torch.randint(50, (4, 4)), torch.arange(4)
    mask = torch.ones_like(ids)
    for data in ({"ids": ids, "labels": labels}, [(ids, labels)], [({"ids": ids}, labels)], [(ids, ids + 2)]):
        samples = load(text_model(), data)
        assert_holds(samples, ids=ids)
        assert samples.notes[0].startswith("Did not feed")
    note = load(text_model(), {"ids": ids, "labels": labels}).notes[0]
    assert note.startswith("Did not feed `labels`: forward does not need it.")
    assert_holds(load(text_model(), [(ids, mask, labels)]), ids=ids, mask=mask)
    assert_holds(load(text_model(), {"ids": ids, "token_types": mask, "text": np.array(["a"] * 4)}), ids=ids)
    assert "labels" in load(text_model(), {"ids": ids, "labels": labels}, "labels=batch:int64")[0]


def test_unusual_signatures_survive_export():
    def forward(self, x, /, *rest, scale, **named):
        return (x + 2 * rest[0] + 3 * named["shift"]) * scale

    module = model(forward)
    x, first, shift = torch.randn(3, 4, 2)
    samples = load(module, [{"shift": shift, "scale": 2.0, "rest_0": first, "x": x, "unused": x}])
    assert_holds(samples, x=x, rest_0=first, shift=shift)
    assert samples.binding.constants == {"scale": 2.0}
    flat = model(lambda self, tensors: samples.binding.call(self.inner, tensors), inner=module)
    tensors = {"x": x, "rest_0": first, "shift": shift}
    exported = torch.export.export(flat, (tensors,), strict=False).module()
    torch.testing.assert_close(exported(tensors), module(x, first, scale=2.0, shift=shift))


def test_a_dict_argument():
    module = model(lambda self, batch: batch["image"] - 2 * batch["depth_map"])
    a, b = torch.randn(2, 4, 3)
    whole = {"image": a, "depth_map": b, "label": torch.arange(4)}
    for data in ([whole], {"batch": {"image": a, "depth_map": b}}, {"batch_image": a, "batch_depth_map": b}):
        assert_holds(load(module, data), batch_image=a, batch_depth_map=b)


def test_raw_pixels():
    pixels = torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8)
    for data in (pixels, pixels.float()):
        with pytest.raises(
            InputError, match=r"raw 0-255 pixels.*input=.input=batch,3,input_2,input_3:float32"
        ):
            load(cnn(), data)
    assert_holds(load(cnn(), pixels, "input=batch,3,input_2,input_3:float32"), input=pixels.float())
    assert_holds(load(model(lambda self, x: self.net(x / 255), net=cnn()), pixels), x=pixels)
    one_bright = torch.rand(9, 3, 8, 8) * torch.tensor([200] + [1] * 8).view(-1, 1, 1, 1)
    assert_holds(load(cnn(), one_bright), input=one_bright)
    trained_on_them = cnn()
    for _ in range(30):
        trained_on_them(pixels.float())
    assert_holds(load(trained_on_them, pixels), input=pixels.float())


@pytest.mark.parametrize(
    ("norm", "is_taken"),
    [
        (nn.InstanceNorm2d(4), True),
        (nn.Sequential(nn.ReLU(), nn.GroupNorm(2, 4)), True),
        (nn.Sequential(nn.Flatten(2), nn.LayerNorm(36)), True),
        (nn.BatchNorm2d(4, track_running_stats=False), True),
        (nn.InstanceNorm2d(4, track_running_stats=True), False),
        (nn.Sequential(nn.Tanh(), nn.InstanceNorm2d(4)), False),
    ],
)
def test_raw_pixels_before_a_norm(norm, is_taken):
    module, pixels = nn.Sequential(nn.Conv2d(3, 4, 3), norm).eval(), torch.randint(256, (4, 3, 8, 8)).float()
    with contextlib.nullcontext() if is_taken else pytest.raises(InputError, match="raw 0-255"):
        assert len(load(module, pixels))


@pytest.mark.parametrize("data", [torch.ones(4, 4), None])
def test_a_fault_of_the_model_is_not_put_on_the_samples(data):
    module = model(lambda self, x: self.fc(x) * self.gain, fc=nn.Linear(4, 4))
    with pytest.raises(InputError, match=r"of its own.*'gain' at .*test_samples.py:\d+ \(`module = "):
        load(module, data)
    module.gain = 2
    assert len(load(module, data))


def test_layers_that_do_not_fit_each_other():
    module = model(lambda self, x: self.b(self.a(x)), a=nn.Linear(4, 4), b=nn.Linear(5, 2))
    with pytest.raises(InputError, match=r"test_samples.py:\d+.*the fault is in the model"):
        load(module, torch.ones(4, 4))


def with_value(tensor, index, value):
    tensor[index] = value
    return tensor


@pytest.mark.parametrize(
    ("build", "data", "message"),
    [
        (cnn, torch.ones(4, 8, 8, 3), r"channels-last.*transpose\(0, 3, 1, 2\)"),
        (cnn, torch.ones(4, 8, 8, 3, dtype=torch.uint8), "channels-last"),
        (cnn, torch.ones(8, 8, 3), r"\(8, 8, 3\).*size and layout that forward takes"),
        (cnn, torch.ones(4, 5, 8, 8), r"\(4, 5, 8, 8\).*to have 3 channels"),
        (lambda: nn.Conv2d(1, 2, 3), torch.ones(4, 8, 8), "channel axis is missing"),
        (cnn, with_value(torch.ones(9, 3, 8, 8), (7, 1), np.nan), "input holds NaN in sample 7"),
        (cnn, with_value(torch.ones(9, 3, 8, 8), (1, 1), np.nan), "input holds NaN in sample 1"),
        (cnn, with_value(torch.ones(9, 3, 8, 8), (8, 1), -np.inf), "infinity in sample 8"),
        (cnn, with_value(torch.ones(9, 3, 8, 8).double(), 5, 1e300), "beyond float32 in sample 5"),
        (
            lambda: nn.GRU(4, 4),
            [with_value(torch.rand(6, 5, 4), (2, 4), np.nan)],
            "NaN in sample 4 of batch 0",
        ),
        (cnn, [torch.ones(2, 3, 8, 8), torch.ones(2, 3, 2, 2)], "does not run on sample 0 of batch 1"),
        (cnn, [{"input": torch.ones(2, 3, 8, 8)}, {"input": torch.ones(2, 3)}], "same axes"),
        (cnn, {"train": torch.ones(2, 3, 8, 8), "test": torch.ones(2, 3, 8, 8)}, "no input in.*train, test"),
        (cnn, [], "no batches"),
        (cnn, ["cat.jpg"], "holds no tensors"),
        (cnn, 3, "type int"),
        (text_model, with_value(torch.ones(9, 4).long(), 6, 50), "sample 6 .*ids reaches 50.* 0 to 49"),
        (text_model, with_value(torch.ones(9, 4).long(), 0, -100), "ids reaches -100"),
        (text_model, torch.rand(9, 4), "float32.*(Long|int64)"),
        (text_model, {"ids": torch.ones(9, 4).long(), "mask": torch.ones(8, 4)}, "number of samples"),
        (text_model, {"input_ids": torch.ones(9, 4).long(), "b": torch.ones(9, 4)}, "no ids in"),
    ],
)
def test_bad_data_gets_one_message_with_the_cause(build, data, message):
    with pytest.raises(InputError, match=message) as caught:
        load(build(), data)
    assert "\n" not in str(caught.value)


def test_input_flags_are_held_against_the_data_and_the_file():
    data = {"ids": torch.ones(3, 4).long(), "mask": torch.ones(3, 1)}
    with pytest.raises(InputError, match="'time' is 4 long in ids but 1 in mask"):
        load(text_model(), data, "ids=batch,time:int64", "mask=batch,time")
    with pytest.raises(InputError, match=r"names x, but forward takes \(input\)"):
        load(cnn(), None, "x=batch,3,8,8")
    with pytest.raises(InputError, match="contradicts"):
        load(cnn(), None, "input=batch,3,9,9", declared=[TensorSpec("input", ("n", 3, 8, 8), "float32")])


def test_a_likely_input_that_the_data_lacks_is_named():
    module = model(lambda self, source=None, target=None: source + target)
    hints = [TensorSpec(name, ("batch", 4), "float32") for name in ("source", "target")]
    with pytest.raises(InputError, match="also takes target"):
        load_samples(Source(module, "model", hints=hints), {"source": torch.ones(3, 4)})


def test_a_graph_is_one_sample():
    module = model(lambda self, x, adjacency: adjacency @ self.fc(x), fc=nn.Linear(4, 2))
    samples = load(module, {"x": torch.randn(30, 4), "adjacency": torch.rand(30, 30)})
    assert (len(samples), samples.batch_axes, samples.shapes(0)["adjacency"]) == (1, {}, (30, 30))
