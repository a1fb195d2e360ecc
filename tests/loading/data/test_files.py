"""Data files as people save them, read for a model whose inputs are known."""

import io
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from nnexport.errors import InputError
from nnexport.loading.data.files import read_batches
from nnexport.loading.data.specs import parse_inputs
from nnexport.loading.data.torch_readers import open_pt

X = np.arange(10 * 3 * 4, dtype=np.float32).reshape(10, 3, 4)
LABELS = np.arange(10)


def read(path, *flags, batch_size=4):
    return list(read_batches(path, parse_inputs(flags or ["x=batch,3,4"])[0], batch_size))


def strided_view():
    """X, as a view that starts inside its storage and is not contiguous."""
    storage = torch.zeros(12, 4, 3)
    storage[2:] = torch.from_numpy(X).transpose(1, 2)
    return storage[2:].transpose(1, 2)


def save_repacked(path):
    original = io.BytesIO()
    torch.save({"labels": torch.tensor(LABELS), "x": torch.tensor(X)}, original)
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))


SAVERS = {
    "repacked.pt": save_repacked,
    "plain.npy": lambda path: np.save(path, X),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "big_endian_float64.npy": lambda path: np.save(path, X.astype(">f8")),
    "integers.npy": lambda path: np.save(path, X.astype(np.uint8)),
    "extras.npz": lambda path: np.savez(path, names=np.array([None, "a"]), x=X, labels=LABELS),
    "lone_key.npz": lambda path: np.savez(path, images=X, y=LABELS),
    "unnamed.npz": lambda path: np.savez(path, X, LABELS),
    "compressed.npz": lambda path: np.savez_compressed(path, labels=LABELS, x=X),
    "plain.safetensors": lambda path: safetensors.numpy.save_file({"labels": LABELS, "x": X}, path),
    "bf16.safetensors": lambda path: safetensors.torch.save_file({"x": torch.tensor(X).bfloat16()}, path),
    "view.pt": lambda path: torch.save({"labels": torch.tensor(LABELS), "x": strided_view()}, path),
    "bf16.pt": lambda path: torch.save(torch.tensor(X).bfloat16(), path),
    "parameter.pt": lambda path: torch.save(torch.nn.Parameter(torch.tensor(X)), path),
    "pair.pt": lambda path: torch.save((torch.tensor(X), torch.tensor(LABELS)), path),
    "list_pair.pt": lambda path: torch.save([torch.tensor(X), torch.tensor(LABELS)], path),
    "batches.pt": lambda path: torch.save(list(torch.tensor(X).split(4)), path),
    "numpy_inside.pt": lambda path: torch.save({"x": X, "epoch": 3}, path),
    "legacy.pt": lambda path: torch.save(torch.tensor(X), path, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    SAVERS[name](tmp_path / name)
    batches = [batch["x"] for batch in read(tmp_path / name)]
    assert [len(batch) for batch in batches] == [4, 4, 2]
    assert all(b.dtype == np.float32 and b.flags.c_contiguous and b.flags.writeable for b in batches)
    np.testing.assert_array_equal(np.concatenate(batches), X)


def test_a_folder_is_read_in_natural_order_each_file_whole(tmp_path):
    for length in (10, 2, 9):
        np.save(tmp_path / f"batch{length}.npy", X[:length])
    (tmp_path / "._batch1.npy").write_bytes(b"left by macOS")
    (tmp_path / "notes.txt").write_text("hello")
    assert [len(batch["x"]) for batch in read(tmp_path)] == [2, 9, 10]


def test_chunks_follow_the_declared_axes(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, x=X, table=np.ones((7, 2)))
    assert [b["x"].shape for b in read(path, "x=5,3,4")] == [(5, 3, 4)] * 2
    assert [b["x"].shape for b in read(path, "x=time,batch,4", batch_size=2)] == [(10, 2, 4), (10, 1, 4)]
    assert [b["table"].shape for b in read(path, "x=batch,3,4", "table=7,2")] == [(7, 2)] * 3
    with pytest.raises(InputError, match=r"10 samples.*exactly 4"):
        read(path, "x=4,3,4")
    with pytest.raises(InputError, match="x has 10, table has 7"):
        read(path, "x=batch,3,4", "table=batch,2")


def test_a_pt_file_is_read_in_place(tmp_path):
    """Notices if torch stops telling where a tensor lies, which would silently load the whole file."""
    SAVERS["view.pt"](tmp_path / "view.pt")
    assert open_pt(tmp_path / "view.pt")["x"].file.path == tmp_path / "view.pt"


def test_only_the_members_of_a_dict_argument_may_drop_their_prefix(tmp_path):
    np.savez(tmp_path / "data.npz", ids=X, depth=-X)
    batch = read(tmp_path / "data.npz", "batch_depth=n,3,4", "batch_ids=n,3,4")[0]
    np.testing.assert_equal(batch, {"batch_depth": -X[:4], "batch_ids": X[:4]})
    with pytest.raises(InputError, match="no decoder_ids"):
        read(tmp_path / "data.npz", "ids=n,3,4", "decoder_ids=n,3,4")


def test_one_sample_without_its_batch_axis(tmp_path):
    np.save(tmp_path / "one.npy", X[1])
    np.testing.assert_array_equal(read(tmp_path / "one.npy")[0]["x"], X[1:2])


@pytest.mark.parametrize("name", ["plain.npy", "compressed.npz", "plain.safetensors", "view.pt"])
@pytest.mark.parametrize(
    ("damage", "message"), [("cut", "truncated"), ("foreign", "not a"), ("empty", "empty")]
)
def test_damaged_files(tmp_path, name, damage, message):
    path = tmp_path / name
    SAVERS[name](path)
    path.write_bytes({"cut": path.read_bytes()[:-40], "foreign": b"<html>404</html>", "empty": b""}[damage])
    with pytest.raises(InputError, match=message) as caught:
        read(path)
    assert name in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("arrays", "flag", "message"),
    [
        ({"a": X, "b": X}, "x=batch,3,4", "no x in .*holds a, b"),
        ({"x": X[:0]}, "x=batch,3,4", "empty"),
        ({"x": X}, "x=batch,4,3", r"channels-last.*transpose\(0, 2, 1\)"),
        ({"x": X}, "x=batch,5", r"\(10, 3, 4\).*x=batch,5"),
        ({"x": X + 0.5}, "x=batch,3,4:int64", "int64 cannot represent"),
        ({"x": LABELS + 2**40}, "x=batch:int32", "int32 cannot represent"),
        ({"x": np.array([X[0], X[0, :2]], dtype=object)}, "x=batch,3,4", "unequal length"),
        ({"x": np.array(["a sentence"])}, "x=batch,time:int64", "holds text"),
    ],
)
def test_unusable_arrays(tmp_path, arrays, flag, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "data.npz", flag)


def test_missing_and_foreign_paths(tmp_path):
    (tmp_path / "cat.jpg").write_bytes(b"jpeg")
    for path, message in {
        "no.npy": "does not exist",
        "cat.jpg": "is of a kind that cannot be read",
        ".": "holds no pictures, no WAV files and no .npz",
    }.items():
        with pytest.raises(InputError, match=message):
            read(tmp_path / path)


def test_a_pickled_object_is_named_and_not_built(tmp_path):
    torch.save(torch.utils.data.TensorDataset(torch.tensor(X)), tmp_path / "data.pt")
    with pytest.raises(InputError, match=r"TensorDataset.*plain tensors"):
        read(tmp_path / "data.pt")


def test_torch_is_not_imported(tmp_path):
    for name in ("plain.npy", "compressed.npz", "bf16.safetensors"):
        SAVERS[name](tmp_path / name)
    code = (
        "import sys; from nnexport.loading.data.files import read_batches, TensorSpec\n"
        "print(len(list(read_batches(sys.argv[1], [TensorSpec('x', ('batch', 3, 4), 'float32')]))), "
        "'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split() == [
        "3",
        "False",
    ]


@pytest.mark.parametrize("flag", ["x", "=1,2", "x=1,,2", "x=-1,3", "x=0", "x=3x4", "x=1:complex64"])
def test_malformed_input_flags(flag):
    with pytest.raises(InputError, match=f"input=.{flag}"):
        parse_inputs([flag])


def test_input_flags():
    specs, typed = parse_inputs(["x=(batch, 3, 8)", "ids=batch,time:int64", "t="])
    assert specs == [
        ("x", ("batch", 3, 8), "float32"),
        ("ids", ("batch", "time"), "int64"),
        ("t", (), "float32"),
    ]
    assert typed == {"ids"}
