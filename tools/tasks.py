"""Task metrics, fed one batch at a time so that a language model's scores never pile up in memory."""

from typing import Protocol

import numpy as np

Batch = dict[str, np.ndarray]


class Metric(Protocol):
    name: str

    def add(self, inputs: Batch, output: np.ndarray, labels: np.ndarray) -> None:
        """Count one batch. `output` is the model's first output."""

    def value(self) -> float: ...


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64)).astype(scores.dtype)


class Accuracy:
    """The percentage of samples whose top score is their label."""

    name = "accuracy"

    def __init__(self) -> None:
        self.right = self.count = 0

    def add(self, inputs: Batch, output: np.ndarray, labels: np.ndarray) -> None:
        self.right += int((output.argmax(-1) == labels).sum())
        self.count += len(labels)

    def value(self) -> float:
        return 100 * self.right / self.count


class NoTask:
    """For features, or random weights. Every recipe then keeps the task, and the peer is the fastest."""

    name = "no task"

    def add(self, inputs: Batch, output: np.ndarray, labels: np.ndarray) -> None:
        pass

    def value(self) -> float:
        return 0.0


class Perplexity:
    """`labels` holds the token that follows each position."""

    name = "perplexity"

    def __init__(self) -> None:
        self.loss, self.count = 0.0, 0

    def add(self, inputs: Batch, output: np.ndarray, labels: np.ndarray) -> None:
        self.loss -= float(np.take_along_axis(log_softmax(output), labels[..., None], -1).sum())
        self.count += labels.size

    def value(self) -> float:
        return float(np.exp(self.loss / self.count))


class CentroidAccuracy:
    """For an encoder: the percentage of sentences whose embedding is nearest to their own class's mean.

    An embedding is the normalized mean over a sentence's tokens. The means leave out the sentence judged.
    """

    name = "accuracy"

    def __init__(self) -> None:
        self.embeddings: list[np.ndarray] = []
        self.labels: list[np.ndarray] = []

    def add(self, inputs: Batch, output: np.ndarray, labels: np.ndarray) -> None:
        pooled = (output * inputs["attention_mask"][..., None]).sum(1)
        self.embeddings.append(pooled / np.linalg.norm(pooled, axis=-1, keepdims=True))
        self.labels.append(labels)

    def value(self) -> float:
        embeddings, labels = np.concatenate(self.embeddings), np.concatenate(self.labels)
        distances = []
        for label in range(labels.max() + 1):
            member = (labels == label)[:, None]
            others = (embeddings * member).sum(0) - embeddings * member
            distances.append(np.linalg.norm(embeddings - others / (member.sum() - member).clip(1), axis=-1))
        return float(100 * np.mean(np.argmin(distances, axis=0) == labels))
