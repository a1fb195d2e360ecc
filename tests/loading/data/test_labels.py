import json

import numpy as np
import pytest
import soundfile
import torch
from torch import nn

import nnexport
from nnexport import cli
from nnexport.loading.data.labels import as_written, stored_labels
from nnexport.loading.data.samples import load_samples
from nnexport.loading.model import load_model
from nnexport.loading.raw.preparing import find_preparer

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "answers", [["1990", "3.50", "007", "1e3"], ["[noise] so", ["a", "3.50"], [], "[1]", "a, b"]]
)
def test_written_labels_are_there_letter_for_letter(tmp_path, answers):
    rows = [{"question": "q" * (n + 1), "context": "c", "answer": x} for n, x in enumerate(answers)]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    raw = find_preparer(file, lambda pair: np.float32([len(pair[0]), 1]), None).sampled()
    samples = load_samples(load_model(nn.Linear(2, 2)), raw, ())
    labels = as_written(samples)
    found = {int(samples[n]["input"][0, 0]): labels.verbatim(n) for n in range(len(samples))}
    assert found == {n + 1: [x] for n, x in enumerate(answers)}


@pytest.mark.parametrize("pictures", ["input", "images"])
@pytest.mark.parametrize(("name", "dtype"), [("labels", np.int64), ("masks", np.uint8), ("masks", bool)])
def test_masks_are_labels(tmp_path, pictures, name, dtype):
    masks = RANDOM.integers(3, size=(6, 4, 5)).astype(dtype)
    np.savez(tmp_path / "data.npz", **{pictures: RANDOM.normal(size=(6, 3, 4, 5)), name: masks})
    labels = stored_labels(load_samples(load_model(nn.Conv2d(3, 3, 1)), tmp_path / "data.npz", ()))
    assert np.array_equal(np.concatenate([labels[n] for n in range(6)]), masks)


def test_a_table_of_recordings_from_optimize_to_rows(tmp_path):
    (tmp_path / "prep.py").write_text("def features(waveform):\n    return waveform[:8]\n")
    prepare, model = f"{tmp_path}/prep.py:features", nn.Sequential(nn.Linear(8, 2), nn.Softmax(1))
    waveforms = RANDOM.uniform(-1, 1, (12, 8)).astype(np.float32)
    expected = model(torch.from_numpy(waveforms)).detach().numpy()
    for n, waveform in enumerate(waveforms):
        soundfile.write(tmp_path / f"{n}.wav", waveform, 8000, "FLOAT")
    rows = "".join(f"{y.argmax()},{n}.wav\n" for n, y in enumerate(expected))
    (table := tmp_path / "clips.csv").write_text(f"label,path\n1,\n{rows}")
    result = nnexport.optimize(
        model, data=table, preprocess=prepare, precision="fp32", threads=1, out=tmp_path / "result"
    )
    assert result.report.task.reference == 100
    assert nnexport.assert_within_budget(model, result.path, table, preprocess=prepare).task.samples == 12
    out = tmp_path / "answers.jsonl"
    with pytest.raises(SystemExit):
        cli.main(["run", str(result.path), "--data", str(table), "--preprocess", prepare, "-o", str(out)])
    answers = list(map(json.loads, out.read_text().splitlines()))
    assert [x["item"] for x in answers] == list(range(1, 13))
    assert np.array([x["output"] for x in answers]) == pytest.approx(expected, abs=1e-5)
