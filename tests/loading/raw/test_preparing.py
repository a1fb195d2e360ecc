import numpy as np
import pytest
import soundfile
from PIL import Image

from nnexport import InputError
from nnexport.loading.raw import preparing
from nnexport.loading.raw.items import find_items
from nnexport.loading.raw.preparing import find_preparer

PIXELS = np.repeat(np.arange(24, dtype=np.uint8).reshape(4, 6, 1) * 10, 3, 2)


def save(path, picture=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture or Image.fromarray(PIXELS)).save(path, **options)


def prepared(folder, function):
    preparer = find_preparer(folder, function, None)
    return [batch.content[0] for batch in preparer.prepared(preparer.items.items)], preparer


def test_grey_cmyk_deep_and_rotated_pictures_come_out_alike(tmp_path):
    upright, exif = Image.fromarray(PIXELS), Image.Exif()
    exif[274] = 6
    save(tmp_path / "a.PNG")
    save(tmp_path / "b.png", upright.convert("L"))
    save(tmp_path / "c.tif", upright.convert("CMYK"))
    save(tmp_path / "d.png", upright.convert("RGBA"))
    save(tmp_path / "e.png", Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257))
    save(tmp_path / "f.png", upright.rotate(90, expand=True), exif=exif)
    save(tmp_path / "g.tif", Image.fromarray((PIXELS[..., 0] + np.float32(0.01)) / np.float32(255.01)))
    save(tmp_path / "h.png", Image.fromarray(np.dstack([0 * PIXELS, 255 - PIXELS[..., 0]])))  # ink on nothing
    for stray in ("notes.txt", "Thumbs.db", "._a.png"):
        (tmp_path / stray).write_text("no picture")
    arrays, _ = prepared(tmp_path, np.asarray)
    assert len(arrays) == 8 and all(np.array_equal(x, PIXELS) for x in arrays)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
def test_a_wide_type_keeps_its_values_or_says_that_white_is_unknown(tmp_path, dtype):
    save(tmp_path / "a.tif", Image.fromarray(PIXELS[..., 0].astype(dtype)))
    assert np.array_equal(prepared(tmp_path, np.asarray)[0][0], PIXELS)
    save(tmp_path / "a.tif", Image.fromarray(PIXELS[..., 0].astype(dtype) * 16))
    with pytest.raises(InputError, match=r"a\.tif holds values from 0 to 3680"):
        prepared(tmp_path, np.asarray)


@pytest.mark.parametrize("inside", ["", "pets/", "train/"])
def test_subfolders_are_labels(tmp_path, inside):
    for name in ("cat/10.png", "cat/2.png", "dog/more/1.png"):
        save(tmp_path / (inside + name))
    found = [(item.source.name, item.label) for item in find_items(tmp_path).items]
    assert found == [("2.png", "cat"), ("10.png", "cat"), ("1.png", "dog")]


@pytest.mark.parametrize("name", ["cut.jpg", "cut.wav"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"RIFF, and no more")
    with pytest.raises(InputError, match=f"Cannot read the .*{name}"):
        prepared(tmp_path, np.asarray)


def test_recordings_become_mono_at_the_commonest_rate(tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 200 * np.arange(rate // 10) / rate)

    soundfile.write(tmp_path / "a.wav", tone(8000), 8000, "PCM_16")
    soundfile.write(tmp_path / "b.WAV", np.stack([tone(8000)] * 2, 1), 8000, "FLOAT", format="WAV")
    soundfile.write(tmp_path / "c.wav", tone(44100), 44100, "PCM_24")
    arrays, preparer = prepared(tmp_path, lambda waveform, rate: waveform * (rate == 8000))
    assert all(x.dtype == np.float32 and np.abs(x - tone(8000))[20:-20].max() < 0.01 for x in arrays)
    assert len(arrays) == 3 and "1 of 3 recordings were resampled to 8,000 Hz" in preparer.warnings[0]


def test_a_large_folder_is_sampled_evenly_and_the_rest_is_never_opened(tmp_path, monkeypatch):
    monkeypatch.setitem(preparing._MOST, "picture", 6)
    for n in range(30):
        save(tmp_path / f"{n // 10}/{n}.png")
    (tmp_path / "0/1.png").write_text("damaged")
    data = find_preparer(tmp_path, np.asarray, None).sampled()
    assert sorted(batch.labels[0].text for batch in data.batches) == list("001122")
    assert "Used 6 of the 30 pictures" in data.notes[-1]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (None, "holds pictures, and the model brings no processor.*preprocess="),
        (lambda picture: 1 / 0, r"`preprocess=` fails on .*a.png \(ZeroDivisionError"),
        (lambda picture: picture, "returns no array for .*a.png"),
        ("missing.py:f", "preprocess=.missing.py.: there is no such file"),
        ("json:nothing", "json has no function named nothing"),
        ("prep.py", "takes a function as FILE.py:NAME"),
    ],
)
def test_a_missing_or_failing_function_is_explained(tmp_path, function, cause):
    save(tmp_path / "a.png")
    with pytest.raises(InputError, match=cause):
        find_preparer(tmp_path, function, lambda: tmp_path).sampled()


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_models_own_processor_sees_transparent_pixels_as_in_transformers_pipelines(tmp_path, mode):
    import transformers
    from transformers.image_utils import load_image

    processor = transformers.ViTImageProcessorPil(size={"height": 4, "width": 6})
    processor.save_pretrained(tmp_path / "files")
    save(file := tmp_path / "a.png", Image.fromarray(np.dstack([PIXELS, PIXELS[::-1, :, 0]])).convert(mode))
    (batch,) = find_preparer(file, None, lambda: tmp_path / "files").sampled().batches
    expected = processor(load_image(str(file)))["pixel_values"]
    assert np.array_equal(batch.content["pixel_values"][...], expected)


def test_a_speech_model_with_a_tokenizer_gets_a_tables_recordings_and_not_its_text(tmp_path):
    import transformers

    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "<pad>"}')
    soundfile.write(tmp_path / "a.flac", np.full(400, 0.5), 16000)
    (table := tmp_path / "metadata.jsonl").write_text('{"text": "ONE TWO", "file_name": "a.flac"}')
    (batch,) = find_preparer(table, None, lambda: tmp_path).sampled().batches
    assert batch.content["input_values"][...].tolist() == [[0.5] * 400] and batch.labels[0].text == "ONE TWO"
