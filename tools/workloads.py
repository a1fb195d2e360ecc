"""Real models with real inputs, by name.

    python -m tools.workloads distilbert -o given.npz

writes the samples that an optimizer may see, and prints the arguments that name the model to nnexport.
`given` and `unseen` samples never overlap, and are the same on every run.
"""

import argparse
import json
import pkgutil
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tools.tasks import Accuracy, Batch, CentroidAccuracy, Metric, NoTask, Perplexity

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
TOKENS = 128
_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Samples(Protocol):
    def given(self, hub: str, data: Path, times: int) -> Batch: ...

    def unseen(self, hub: str, data: Path, limit: int | None) -> tuple[Batch, np.ndarray]: ...


@dataclass(frozen=True)
class Pictures:
    """ImageNet photographs, each named after its class. More given samples are repeats."""

    input: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    count: int = 128

    def given(self, hub: str, data: Path, times: int) -> Batch:
        return self._load(self._files(data)[: self.count] * times)

    def unseen(self, hub: str, data: Path, limit: int | None) -> tuple[Batch, np.ndarray]:
        files = self._files(data)[self.count :][:limit]
        return self._load(files), np.array([int(file.stem) for file in files])

    def _files(self, data: Path) -> list[Path]:
        return _shuffled(sorted(file for file in (data / "images").iterdir() if file.suffix == ".jpg"))

    def _load(self, files: list[Path]) -> Batch:
        from PIL import Image

        pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
        scaled = (pixels / np.float32(255) - np.array(self.mean, "f")) / np.array(self.std, "f")
        return {self.input: np.ascontiguousarray(scaled.transpose(0, 3, 1, 2))}


@dataclass(frozen=True)
class Sentences:
    """SST-2, padded: given from its training set (repeated once that runs out), unseen from its dev set."""

    count: int = 256
    padding: str = "max_length"  # or "longest"

    def given(self, hub: str, data: Path, times: int) -> Batch:
        rows = self._rows(data / "sst2_train.tsv")
        return self._encode(hub, (rows * times)[: self.count * times])

    def unseen(self, hub: str, data: Path, limit: int | None) -> tuple[Batch, np.ndarray]:
        rows = self._rows(data / "sst2_dev.tsv")[: limit or 2 * self.count]
        return self._encode(hub, rows), np.array([int(label) for _, label in rows])

    def _rows(self, file: Path) -> list[list[str]]:
        return _shuffled([line.split("\t") for line in file.read_text("utf-8").splitlines()])

    def _encode(self, hub: str, rows: list[list[str]]) -> Batch:
        texts = [text for text, _ in rows]
        encoded = _tokenizer(hub)(texts, padding=self.padding, truncation=True, max_length=TOKENS)
        return {name: np.array(encoded[name], np.int64) for name in ("input_ids", "attention_mask")}


@dataclass(frozen=True)
class Windows:
    """WikiText-2: given from its first half, unseen from its second, so that they share few topics."""

    count: int = 64

    def given(self, hub: str, data: Path, times: int) -> Batch:
        windows = self._windows(hub, data, half=0)
        return {"input_ids": windows.take(range(self.count * times), axis=0, mode="wrap")[:, :-1].copy()}

    def unseen(self, hub: str, data: Path, limit: int | None) -> tuple[Batch, np.ndarray]:
        windows = self._windows(hub, data, half=1)[: limit or self.count]
        return {"input_ids": windows[:, :-1].copy()}, windows[:, 1:]

    def _windows(self, hub: str, data: Path, half: int) -> np.ndarray:
        """Each has one token more than the model reads: the label of the last position."""
        lines = (data / "wikitext2_valid.txt").read_text("utf-8").splitlines(keepends=True)
        text = "".join(lines[len(lines) // 2 :] if half else lines[: len(lines) // 2])
        ids = _tokenizer(hub)(text, verbose=False)["input_ids"]
        starts = _shuffled(list(range(0, len(ids) - TOKENS, TOKENS + 1)))
        return np.array([ids[start : start + TOKENS + 1] for start in starts], np.int64)


@dataclass(frozen=True)
class Workload:
    name: str
    hub: str
    samples: Samples
    metric: Callable[[], Metric] = Accuracy
    convolutional: bool = False
    scores: bool = True  # whether the first output holds class or token scores
    factory: str | None = None  # MODULE:FUNCTION, where the hub holds only a state dict
    served: int = 0  # sentences in a padded batch; 0 if every position is timed as a real token
    own: str | None = None  # MODULE:CLASS that wraps the hub's model, as a user's own module would
    task: str | None = None  # what its user would give --task

    def model(self) -> Any:
        """The fp32 torch module in eval mode. It takes the samples' keys as keyword arguments."""
        if self.factory:
            from safetensors.torch import load_file

            module = pkgutil.resolve_name(self.factory)()
            module.load_state_dict(load_file(self._state_dict()))
            return module.eval()
        return pkgutil.resolve_name(self.own or "tools.own_modules:pretrained")(self.hub).eval()

    def write_given(self, file: Path, data: Path = DATA, times: int = 1) -> None:
        """The samples, and beside them the weights of an own module."""
        np.savez(file, allow_pickle=False, **self.given(data, times))
        if self.own:
            import torch

            torch.save(self.model().state_dict(), file.with_suffix(".pt"))

    def arguments(self, given: Path) -> list[str]:
        """What names this model, and the samples from `write_given`, on nnexport's command line."""
        model = [self._state_dict(), "--code", self.factory] if self.factory else [self.hub]
        if self.own:
            model = [
                str(given.with_suffix(".pt")),
                "--code",
                self.own,
                "--args",
                json.dumps({"hub": self.hub}),
            ]
        return [*model, "--data", str(given)]

    def timed(self, unseen: Batch, size: int) -> Batch:
        """A padded batch is as long as its longest sentence.

        Otherwise sentences are joined until nothing is masked. Real tokens matter, since a row that leaves a
        layer's range takes longer.
        """
        batch = {name: x.take(range(size), axis=0, mode="wrap") for name, x in unseen.items()}
        if self.served:
            return {name: x[:, : batch["attention_mask"].sum(1).max()].copy() for name, x in batch.items()}
        if "attention_mask" not in batch:
            return batch
        rows = [
            ids[mask > 0] for ids, mask in zip(unseen["input_ids"], unseen["attention_mask"], strict=True)
        ]
        ids = batch["input_ids"]
        ids[:, 1:-1] = np.resize(np.concatenate([row[1:-1] for row in rows]), ids[:, 1:-1].shape)
        ids[:, -1] = rows[0][-1]
        return batch | {"attention_mask": np.ones_like(ids)}

    def given(self, data: Path = DATA, times: int = 1) -> Batch:
        """What an optimizer may calibrate on; `times` as many as usual."""
        return self.samples.given(self.hub, data, times)

    def unseen(self, data: Path = DATA, limit: int | None = None) -> tuple[Batch, np.ndarray]:
        """Inputs and labels to judge a result by."""
        return self.samples.unseen(self.hub, data, limit)

    def _state_dict(self) -> str:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(self.hub, "model.safetensors")
        return cached if isinstance(cached, str) else hf_hub_download(self.hub, "model.safetensors")


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "resnet18",
            "timm/resnet18.a1_in1k",
            Pictures("x", *_IMAGENET),
            convolutional=True,
            factory="nnexport.models:resnet18",
        ),
        Workload("resnet50", "microsoft/resnet-50", Pictures("pixel_values", *_IMAGENET), convolutional=True),
        Workload(
            "resnet50-own",
            "microsoft/resnet-50",
            Pictures("x", *_IMAGENET, count=63),
            convolutional=True,
            own="tools.own_modules:PictureModel",
            task="classify",
        ),
        Workload("distilbert", _DISTILBERT, Sentences()),
        Workload("distilbert-padded", _DISTILBERT, Sentences(padding="longest"), served=32),
        Workload(
            "dinov2", "facebook/dinov2-small", Pictures("pixel_values", *_IMAGENET), NoTask, scores=False
        ),
        *(
            Workload(
                name,
                hub,
                Pictures("x", *_IMAGENET),
                convolutional=True,
                factory=f"tools.mobile_networks:{kind}",
            )
            for name, kind, hub in (
                ("efficientnet", "EfficientNet", "timm/efficientnet_b0.ra_in1k"),
                ("mobilenetv3", "MobileNetV3", "timm/mobilenetv3_large_100.ra_in1k"),
            )
        ),
        Workload("distilgpt2", "distilbert/distilgpt2", Windows(), Perplexity),
        Workload(
            "distilgpt2-own",
            "distilbert/distilgpt2",
            Windows(count=48),
            Perplexity,
            own="tools.own_modules:TextModel",
            task="classify",
        ),
        Workload("vit", "google/vit-base-patch16-224", Pictures("pixel_values", (0.5,) * 3, (0.5,) * 3)),
        Workload(
            "minilm", "sentence-transformers/all-MiniLM-L6-v2", Sentences(), CentroidAccuracy, scores=False
        ),
    )
}


def given_text(data: Path = DATA) -> str:
    """What a model that generates is calibrated on: the first half of WikiText-2."""
    lines = (data / "wikitext2_valid.txt").read_text("utf-8").splitlines()
    return "\n".join(lines[: len(lines) // 2])


def batches(samples: Batch, size: int) -> Iterator[Batch]:
    for start in range(0, len(next(iter(samples.values()))), size):
        yield {name: array[start : start + size] for name, array in samples.items()}


def _shuffled(items: list) -> list:
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))]


def _tokenizer(hub: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(hub)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the samples that an optimizer may see.")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("-o", "--out", type=Path, required=True, help="a .npz file")
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of real inputs")
    parser.add_argument("--times", type=int, default=1, help="this many times the usual samples")
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    workload.write_given(options.out, options.data, options.times)
    print(shlex.join(workload.arguments(options.out)))


if __name__ == "__main__":
    main()
