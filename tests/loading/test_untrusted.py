"""Whichever way a file comes in, and however deep its code lies, that code runs only with --trust-pickle."""

import argparse
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from nnexport.errors import InputError
from nnexport.jobs import inspection
from nnexport.loading.data.readers import read_path
from nnexport.loading.model import load_model
from tests.loading.files import PAYLOADS, edited, inside, saved, script, touch

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def marker(tmp_path):
    yield tmp_path / "ran"
    assert not (tmp_path / "ran").exists()


@pytest.fixture(params=PAYLOADS)
def payload(request, marker):
    return PAYLOADS[request.param](marker)


@pytest.fixture
def write(tmp_path):
    def write(content, name="m.pt"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


@pytest.fixture(scope="module")
def program():
    torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(3, 2),)), file := io.BytesIO())
    return file.getvalue()


def test_as_the_model(payload, write):
    with pytest.raises(InputError, match="trust_pickle=True"):
        inspection.inspect(write(payload))


@pytest.mark.parametrize("dump", [saved, pickle.dumps])
def test_beside_the_model(payload, write, dump):
    model = nn.Linear(2, 2)
    source = load_model(write(dump({"model": model, "extra": inside(payload)})))
    assert torch.equal(source.module.weight, model.weight)


def test_inside_the_model(payload, write, marker):
    model = nn.Linear(2, 2)
    model.extra = inside(payload)
    path = write(saved(model))
    with pytest.raises(InputError, match="trust_pickle=True"):
        load_model(path)
    assert not marker.exists()
    load_model(path, trust_pickle=True)
    marker.unlink()  # so the payload does work


def test_among_a_programs_weights(payload, write, program):
    edits = {
        "weights_config.json": lambda text: text.replace(b'"use_pickle": false', b'"use_pickle": true', 1),
        "weight_0": lambda _: payload,
    }
    with pytest.raises(InputError, match="trust_pickle=True"):
        load_model(write(edited(program, edits)))


def test_as_data(payload, write):
    with pytest.raises(InputError):
        read_path(write(payload), 1)


def test_in_an_array_of_data(marker, write):
    with pytest.raises(InputError, match="Python objects"):
        read_path(write(saved({"x": np.array([touch(marker)])})), 1)
    with pytest.raises(InputError, match="other than numbers"):
        read_path(write(saved({"x": np.array([None])})), 1)


def test_in_a_scripts_default_argument(marker, write):
    plain = script(marker, "def forward(self, x, flag: bool = True):\n    return x\n")
    assert load_model(write(plain)).module(1) == 1
    call = f'=torch.save(1, "{marker}") is None'.encode()
    with pytest.raises(InputError, match="default argument"):
        load_model(write(edited(plain, {".py": lambda text: text.replace(b"=True", call)})))


def test_as_the_way_to_copy_an_attribute(write):
    model = nn.Linear(2, 2)
    model.options = argparse.Namespace(__deepcopy__=torch.relu)
    with pytest.raises(InputError, match="a replacement for Namespace"):
        load_model(write(saved(model)))
