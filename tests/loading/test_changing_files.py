"""A trainer may save its files again at any moment."""

import os

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from nnexport.errors import InputError
from nnexport.loading.data.readers import read_path
from nnexport.loading.model import load_model
from nnexport.paths import reading, unchanged
from tests.jobs import error, optimize, run_plain
from tests.loading.files import write_zeros_over

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|LeafSpec)")

X = torch.linspace(-1, 1, 32).reshape(8, 4)
SAVERS = {
    "module": torch.save,
    "state dict": lambda model, path: torch.save(model.state_dict(), path),
    "safetensors": safetensors.torch.save_model,
    "script": lambda model, path: torch.jit.save(torch.jit.script(model), path),
    "program": lambda model, path: torch.export.save(torch.export.export(model, (X,)), path),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_loaded_weights_do_not_follow_the_file(kind, tmp_path):
    model, path = nn.Linear(4, 3), tmp_path / "m.pt2"
    SAVERS[kind](model, path)
    args = {"in_features": 4, "out_features": 3, "device": "meta"}  # so it takes the file's own tensors
    flags = {"code": "torch.nn:Linear", "args": args} if kind in ("state dict", "safetensors") else {}
    module = load_model(path, **flags).module
    write_zeros_over(path)
    torch.testing.assert_close(module(X), model(X))


def test_the_result_has_the_weights_that_were_there_at_the_start(tmp_path):
    model, path = nn.Linear(4, 3), tmp_path / "m.pt"
    torch.save(model, path)

    def train(stage):
        if stage != "Loading the model":
            torch.save(nn.Linear(4, 3), path)

    result = optimize(path, X, tmp_path, precision="fp32", progress=train)
    assert result.report.ok and error(model(X), run_plain(result, input=X)[0]) < 1e-5


@pytest.mark.parametrize("guard", [reading, unchanged])
def test_a_file_that_is_written_to_while_it_is_read_is_refused(guard, tmp_path):
    (path := tmp_path / "m.pt").write_text("old")
    with pytest.raises(InputError, match="changed while it was being read"), guard(path):
        path.write_text("newer")


@pytest.mark.skipif(os.name != "posix", reason="only POSIX renames over an open file")
def test_a_file_that_is_replaced_by_renaming_is_read_to_its_end(tmp_path):
    (path := tmp_path / "m.pt").write_text("old")
    (tmp_path / "next").write_text("newer")
    with reading(path) as file:
        (tmp_path / "next").replace(path)
        assert file.read() == b"old"


def test_samples_that_are_saved_again_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", X)
    (batch,) = read_path(tmp_path / "x.npy", 1).batches
    assert np.array_equal(batch.content[:], X)
    np.save(tmp_path / "x.npy", X[:2])
    with pytest.raises(InputError, match="changed while it was being read"):
        batch.content[:]
