"""A tag for each token, from which entities are grouped as transformers' pipeline does with "simple"."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnexport.results.records import Purpose
from nnexport.tasks.classify import Classify
from nnexport.tasks.items import IDS, ItemOutputs
from nnexport.tasks.shares import Counts, matched
from nnexport.tasks.task import Answer, OutputFacts, Pretrained

_OUTSIDE = ("O", 0)  # where the classes have no names, the first one


class _Entity(NamedTuple):
    kind: str | int
    tokens: tuple[int, ...]


class Tag(Classify):
    name, takes = "tag", "class scores for each token"
    metric, phrase = "f1", "F1 of the entities {} on"
    reads_positions = True

    @classmethod
    def suits(cls, output: OutputFacts) -> bool:
        return (output := output.with_fixed_classes()).has_decisions and output.positions == 1

    @classmethod
    def is_likely(cls, output: OutputFacts) -> bool:
        return False  # `classify` has the same readings

    @classmethod
    def reading(cls, outputs: Sequence[OutputFacts], reason: str) -> Purpose:
        return super().reading([y.with_fixed_classes() for y in outputs], reason)

    @classmethod
    def of_model(cls, model: Pretrained, outputs: Mapping[str, OutputFacts]) -> Purpose | None:
        return cls.of_head(model, ["TOKEN_CLASSIFICATION"], outputs, "logits")

    def answer(self, item: ItemOutputs) -> Answer:
        """`start` and `end` count characters of an item that was given as text, and else tokens."""
        tags, is_float = self.decided(item), item.outputs[self.output].dtype.kind == "f"
        scores = self.probabilities(item).max(-1) if is_float else np.ones(len(tags))
        encoded = None if item.source is None else self.own.encode(item.source, "the text")[0]
        offsets = encoded.offsets if encoded else [(n, n + 1) for n in range(len(tags))]
        entities = []
        for kind, tokens in self._entities(item, encoded and encoded.special_tokens_mask):
            entity = {"entity_group": kind, "score": float(scores[list(tokens)].mean())}
            if self.own.has_tokenizer and IDS in item.inputs:
                entity["word"] = self._word(item, tokens, offsets)
            entities.append(entity | {"start": offsets[tokens[0]][0], "end": offsets[tokens[-1]][1]})
        return {"entities": entities}

    def described(self, item: ItemOutputs) -> str:
        entities = self.answer(item)["entities"]
        return ", ".join(f"{x.get('word', x['start'])} ({x['entity_group']})" for x in entities)

    def compared(self, original: ItemOutputs, ours: ItemOutputs) -> Counts:
        before, after = set(self._entities(original)), set(self._entities(ours))
        return matched(len(before), len(after), len(before & after))

    def _entities(self, item: ItemOutputs, special: list[int] | None = None) -> list[_Entity]:
        """A run of tokens of one kind is an entity, and a tag with "B-" begins a new one."""
        tags = self.decided(item).ravel()
        is_added = np.asarray(special or self.added_tokens(item.inputs.get(IDS, tags)), bool)
        runs: list[tuple[str | int, list[int]]] = []
        before = None
        for place in np.flatnonzero(~is_added[: len(tags)]).tolist():
            name = self.label(int(tags[place]))
            kind = str(name)[2 * str(name).startswith(("B-", "I-")) :]
            if kind != before or str(name).startswith("B-"):
                runs.append((name.split("-", 1)[-1] if isinstance(name, str) else name, []))
            runs[-1][1].append(place)
            before = kind
        return [_Entity(kind, tuple(tokens)) for kind, tokens in runs if kind not in _OUTSIDE]

    def _word(self, item: ItemOutputs, tokens: tuple[int, ...], offsets: list[tuple[int, int]]) -> str:
        """An unknown token stands as it was written."""
        tokenizer = self.own.tokenizer
        pieces = [tokenizer.id_to_token(int(item.inputs[IDS][n])) or "" for n in tokens]
        for n, place in enumerate(tokens):
            if pieces[n] == self.own.text.get("unk_token") and isinstance(item.source, str):
                pieces[n] = item.source[slice(*offsets[place])]
        return tokenizer.decoder.decode(pieces) if tokenizer.decoder else " ".join(pieces)
