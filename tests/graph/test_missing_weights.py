"""A checkpoint may lack the weights that the exported outputs do not depend on, and no others."""

import pytest
import torch
from torch import nn

from nnexport import InputError
from nnexport.graph.program import probe
from nnexport.loading.data.samples import load_samples
from nnexport.loading.model import load_model
from tests.jobs import error, optimize, run_plain

X = torch.rand(16, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.rare = (nn.Linear(4, 4) for _ in range(3))
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.noise = nn.Parameter(torch.full((4,), torch.nan))  # as torch.empty may leave it
        self.shift = nn.Parameter(torch.zeros(4))
        self.shifts = [self.shift]
        self.register_buffer("scale", torch.tensor(1.0))

    def forward(self, x):
        y = self.normed(self.body(x + self.noise if self.training else x)) * self.scale
        y = torch.cond(x.sum() < 0, lambda y: self.rare(y), lambda y: y.clone(), (y + self.shifts[0],))
        return {"features": y, "scores": self.head(y)}


def saved_without(folder, *keys):
    model = Net().eval()
    nn.init.zeros_(model.noise)
    torch.save({key: x for key, x in model.state_dict().items() if key not in keys}, folder / "net.pt")
    return model, folder / "net.pt"


def test_a_weight_for_training_or_for_a_dropped_output_may_be_missing(tmp_path):
    model, file = saved_without(tmp_path, "noise", "head.weight")
    result = optimize(file, X, tmp_path, code=f"{__file__}:Net", output="features", precision="fp32")
    assert result.report.ok and error(model(X)["features"], *run_plain(result, x=X)) < 1e-5
    assert any("lacks noise, head.weight" in note for note in result.report.notes)


@pytest.mark.parametrize(
    "key", ["head.bias", "rare.weight", "shift", "scale", "normed.parametrizations.weight.original0"]
)
def test_a_weight_that_is_read_in_any_way_is_needed(tmp_path, key):
    source = load_model(saved_without(tmp_path, "noise", key)[1], code=f"{__file__}:Net")
    with pytest.raises(InputError, match=f"the file lacks {key}, which the model reads"):
        probe(source, load_samples(source, X, ()))
