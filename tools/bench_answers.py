"""Do a result's answers equal those of the model's own library, and how much faster does it give them?

    python -m tools.bench_answers tag span --data FOLDER

takes a model for each task by its name, from raw items through `nnexport optimize` and `nnexport run`. The
answers on other items are compared with the library's, by measures that share no code with nnexport. The
speed is the report's. `transcribe` needs espeak-ng, and `detect` needs timm.
"""

import argparse
import csv
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tools.workloads import DATA

Row = dict[str, str]


class Job(NamedTuple):
    model: str
    given: int
    unseen: int
    items: Callable[[Path, Path, int], list[Row]]  # from the inputs' folder, into a new one, so many
    agreement: Callable[[str, list[Row], list[Row]], float]  # of the model, the items and `run`'s rows


def _passages(data: Path) -> list[str]:
    lines = (data / "wikitext2_valid.txt").read_text("utf-8").splitlines()
    texts = [re.sub(r" @(.)@ ", r"\1", x).strip() for x in lines if 40 < len(x.split()) < 150]
    return random.Random(0).sample(texts, len(texts))


def _sentences(data: Path, _: Path, count: int) -> list[Row]:
    return [{"text": passage.split(" . ")[0] + " ."} for passage in _passages(data)[:count]]


def _questions(data: Path, _: Path, count: int) -> list[Row]:
    """A passage's first sentence, with "what" in place of its last name or number."""
    rows = []
    for passage in _passages(data):
        if found := re.fullmatch(
            r"(.*[a-z] )([A-Z\d]\w+(?: [A-Z]\w+)*)( .*)", passage.split(" . ")[0] + " ?"
        ):
            rows.append({"question": f"{found[1]}what{found[3]}", "context": passage, "answer": found[2]})
    return rows[:count]


def _pairs(data: Path, folder: Path, count: int) -> list[Row]:
    """Every second question gets another's passage."""
    rows = _questions(data, folder, count)
    return [{"query": x["question"], "passage": rows[n - n % 2]["context"]} for n, x in enumerate(rows)]


def _speech(data: Path, folder: Path, count: int) -> list[Row]:
    lines = (line.split("\t")[0] for line in (data / "sst2_dev.tsv").read_text("utf-8").splitlines())
    texts = [x for x in lines if re.fullmatch(r"[a-z ,.]{40,90}", x)][:count]
    for n, text in enumerate(texts):
        speak = ["espeak-ng", "-v", ("en-us", "en-gb", "en-us+f3")[n % 3], "-s", "150"]
        subprocess.run([*speak, "-w", folder / f"{n}.wav"], input=text.encode(), check=True)
    return [{"path": str(folder / f"{n}.wav"), "text": text} for n, text in enumerate(texts)]


def _photographs(data: Path, folder: Path, count: int) -> list[Row]:
    files = random.Random(0).sample(sorted((data / "images").glob("*.jpg")), count)
    return [{"path": str(shutil.copy(file, folder))} for file in files]


def _column(rows: list[Row], name: str) -> list[Any]:
    return [json.loads(row[name]) for row in rows]


def _pipeline(task: str, model: str, **options: Any) -> Any:
    import transformers

    return transformers.pipeline(task, model, **options)  # type: ignore[call-overload]


def _f1(before: Sequence[Any], after: Sequence[Any]) -> float:
    return 2 * (Counter(before) & Counter(after)).total() / (len(before) + len(after))


def _neighbours(model: str, items: list[Row], rows: list[Row]) -> float:
    from sentence_transformers import SentenceTransformer

    sides = SentenceTransformer(model).encode([x["text"] for x in items]), _column(rows, "sentence_embedding")
    before, after = ((-y @ y.T).argsort(1)[:, 1:11] for y in map(np.asarray, sides))
    return float(np.mean([len(set(a) & set(b)) for a, b in zip(before, after, strict=True)])) / 10


def _order(model: str, items: list[Row], rows: list[Row]) -> float:
    from scipy.stats import kendalltau
    from sentence_transformers import CrossEncoder

    before = CrossEncoder(model).predict([(x["query"], x["passage"]) for x in items])
    return (1 + kendalltau(before, _column(rows, "score")).statistic) / 2


def _spans(model: str, items: list[Row], rows: list[Row]) -> float:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    original, same = transformers.AutoModelForQuestionAnswering.from_pretrained(model), 0
    for item, row in zip(items, rows, strict=True):
        encoded = tokenizer(item["question"], item["context"], return_tensors="pt")
        inside = [n for n, text in enumerate(encoded.sequence_ids()) if text == 1]
        with torch.no_grad():
            y = original(**encoded)
        scores = y.start_logits[0, inside, None] + y.end_logits[0, inside]
        first, last = divmod(int((scores - scores.min()).triu().argmax()), len(inside))
        span = encoded.token_to_chars(inside[first]).start, encoded.token_to_chars(inside[last]).end
        same += item["context"][slice(*span)] == item["context"][int(row["start"]) : int(row["end"])]
    return same / len(items)


def _entities(model: str, items: list[Row], rows: list[Row]) -> float:
    found = _pipeline("ner", model, aggregation_strategy="simple")([x["text"] for x in items])
    before, after = (
        [(n, x["entity_group"], x["start"], x["end"]) for n, entities in enumerate(side) for x in entities]
        for side in (found, _column(rows, "entities"))
    )
    return _f1(before, after)


def _words(model: str, items: list[Row], rows: list[Row]) -> float:
    import soundfile
    import soxr

    transcribe, same, count = _pipeline("automatic-speech-recognition", model), 0, 0
    for item, row in zip(items, rows, strict=True):
        waveform = soxr.resample(*soundfile.read(item["path"], dtype="float32"), 16000)
        before, after = transcribe(waveform)["text"].split(), row["text"].split()
        same += sum(block.size for block in SequenceMatcher(None, before, after).get_matching_blocks())
        count += max(len(before), len(after))
    return same / count


def _boxes(model: str, items: list[Row], rows: list[Row]) -> float:
    import torch
    from scipy.optimize import linear_sum_assignment
    from torchvision.ops import box_iou

    detect, same, count = _pipeline("object-detection", model), 0, 0
    for item, boxes, labels in zip(items, _column(rows, "boxes"), _column(rows, "labels"), strict=True):
        found = detect(item["path"])
        count += len(found) + len(boxes)
        if found and boxes:
            overlaps = box_iou(torch.tensor([list(x["box"].values()) for x in found]), torch.tensor(boxes))
            fits = (overlaps.numpy() >= 0.5) & np.array([[x["label"] == y for y in labels] for x in found])
            same += 2 * int(fits[linear_sum_assignment(fits, maximize=True)].sum())
    return same / count


JOBS = {
    "embed": Job("intfloat/e5-small-v2", 256, 256, _sentences, _neighbours),
    "rank": Job("cross-encoder/ms-marco-MiniLM-L6-v2", 256, 256, _pairs, _order),
    "span": Job("distilbert/distilbert-base-cased-distilled-squad", 256, 256, _questions, _spans),
    "tag": Job("dslim/bert-base-NER", 256, 256, _sentences, _entities),
    "transcribe": Job("facebook/wav2vec2-base-960h", 100, 50, _speech, _words),
    "detect": Job("facebook/detr-resnet-50", 64, 32, _photographs, _boxes),
}


def measured(job: Job, data: Path, folder: Path, threads: int, flags: list[str]) -> str:
    items = job.items(data, folder, job.given + job.unseen)
    given, unseen, result, answers = (
        folder / x for x in ("given.csv", "unseen.csv", "result", "answers.csv")
    )
    for file, rows in ((given, items[: job.given]), (unseen, items[job.given :])):
        with file.open("w", encoding="utf-8", newline="") as stream:
            csv.writer(stream).writerows([rows[0].keys(), *(row.values() for row in rows)])
    for command in (
        ["optimize", job.model, "--data", given, "-o", result, "--no-cache", *flags],
        ["run", result, "--data", unseen, "-o", answers],
    ):
        subprocess.run(
            [sys.executable, "-m", "nnexport", *map(str, [*command, "--threads", threads])], check=True
        )
    csv.field_size_limit(sys.maxsize)
    with answers.open(encoding="utf-8-sig", newline="") as stream:
        agreement = job.agreement(job.model, items[job.given :], list(csv.DictReader(stream)))
    report = json.loads((result / "report.json").read_text("utf-8"))
    claim = "{value:.1%} ({low:.1%} to {high:.1%})".format(**report["agreement"])
    return f"| `{job.model}` | {report['speed']['speedup']:.2f}x | {claim} | {agreement:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=JOBS)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of inputs")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder in which the items and the results stay")
    options, flags = parser.parse_known_args()  # the others go to optimize
    lines = ["| Model | Speed | Agreement in the report | On unseen items |"]
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.tasks:
            (folder := Path(options.keep or temporary, name)).mkdir(parents=True)
            lines.append(measured(JOBS[name], options.data, folder, options.threads, flags))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
