"""The hashes change with every value that matters, and with nothing else."""

import numpy as np
import pytest
import torch
from torch import nn

from nnexport.loading.data.samples import load_samples
from nnexport.loading.fingerprints import samples_fingerprint, weights_fingerprint
from nnexport.loading.model import load_model


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.third = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.third.weight = self.first.weight
        self.register_buffer("scale", torch.ones(4), persistent=False)
        self.tables = {"offset": torch.zeros(4), object(): torch.eye(3).to_sparse()}
        self.bins = np.arange(6.0)
        shift = torch.ones(())
        self.first.register_forward_hook(lambda module, inputs, y: y + shift)

    def forward(self, x, gain=1.0):
        return self.third(self.second(self.first(x))) * self.scale * gain + self.tables["offset"]


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.second.weight.data[3, 3].copy_(m.second.weight.data[3, 3].nextafter(torch.ones(()))),
        lambda m: m.scale.mul_(2),
        lambda m: m.tables["offset"].add_(1),
        lambda m: m.tables.update(other=m.tables.pop("offset")),
        lambda m: m.bins.fill(0),
        lambda m: setattr(m, "bins", m.bins.reshape(2, 3)),
        lambda m: setattr(m, "bins", m.bins.view(np.int64)),
        lambda m: setattr(m.third, "weight", m.second.weight),
        lambda m: m.bfloat16(),
        lambda m: setattr(m, "bins", np.zeros(2, [("name", "O"), ("edge", "f4")])),
        lambda m: setattr(m, "bins", torch.nested.nested_tensor([m.scale, m.scale[1:]], layout=torch.jagged)),
    ],
)
def test_a_changed_weight_changes_the_hash(change):
    changed = Model()
    change(changed)
    assert weights_fingerprint(changed) != weights_fingerprint(Model())


def test_the_hash_of_the_weights_ignores_how_they_lie_in_memory_and_that_the_model_has_run():
    other = Model()
    other.second.weight.data = other.second.weight.data.T.contiguous().T
    source = load_model(other)
    load_samples(source, torch.randn(3, 4))
    assert weights_fingerprint(source.module) == weights_fingerprint(Model())


def test_the_hashes_stay_as_stored_reports_have_them():
    layer = nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    assert weights_fingerprint(layer)[:16] == "3821543f9d959ae0"
    assert samples_fingerprint(load_samples(load_model(layer), torch.eye(2)))[:16] == "ec42faee0f9bfea7"


def hash_of(data):
    return samples_fingerprint(load_samples(load_model(Model()), data))


def test_the_hash_of_the_samples_ignores_the_file_that_holds_them(tmp_path):
    x, labels = np.random.default_rng(0).normal(size=(6, 4)), np.arange(6) % 4
    np.savez(tmp_path / "a.npz", x=x, labels=labels, index=np.arange(6))
    torch.save({"labels": torch.tensor(labels), "x": torch.tensor(x).float()}, tmp_path / "b.pt")
    assert hash_of(tmp_path / "a.npz") == hash_of(tmp_path / "b.pt")


def test_a_changed_sample_label_order_or_argument_changes_the_hash():
    x, labels = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)), torch.arange(6) % 4
    usual, last = {"x": x, "labels": labels}, x.clone()
    last[-1, -1] += 1e-6
    changes = [{}, {"x": last}, {"x": x.flip(0)}, {"labels": labels.flip(0)}, {"gain": 2.0}, {"gain": 3.0}]
    assert len({hash_of(usual | change) for change in changes}) == len(changes)
