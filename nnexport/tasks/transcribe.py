"""Text from a CTC model's scores for each frame: the best of each, without repeats and blanks."""

import re
from collections.abc import Mapping
from functools import cached_property
from itertools import groupby
from typing import ClassVar

from nnexport.results.records import Purpose
from nnexport.tasks.classify import Classify
from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.shares import Counts, edits, words_that_stay
from nnexport.tasks.task import Answer, OutputFacts, Pretrained, Scorer


def _word_errors(task: "Transcribe", item: ItemOutputs) -> Counts:
    """Case and punctuation do not count, since most CTC models write neither."""
    truth, given = (re.findall(r"[\w']+", x.casefold()) for x in (str(item.label), task.described(item)))
    return {None: (edits(truth, given), len(truth))}


class Transcribe(Classify):
    name, takes = "transcribe", "a score for each letter at each frame"
    metric, phrase = "words", "{} of the words stay, in"
    scorers: ClassVar[Mapping[str, Scorer]] = {"wer": Scorer("text", _word_errors, kind="rate")}
    reads_positions = True

    @classmethod
    def suits(cls, output: OutputFacts) -> bool:
        return output.is_float and output.rank == 2 and output.has_decisions

    @classmethod
    def is_likely(cls, output: OutputFacts) -> bool:
        return False  # `classify` has the same readings

    @classmethod
    def of_model(cls, model: Pretrained, outputs: Mapping[str, OutputFacts]) -> Purpose | None:
        return cls.of_head(model, ["CTC"], outputs, "logits")

    def answer(self, item: ItemOutputs) -> Answer:
        return {"text": self.described(item)}

    def described(self, item: ItemOutputs) -> str:
        """Without a vocabulary, the blank is class 0, as in torch's CTCLoss, and each class is a word."""
        settings, numbers = self.own.text, [n for n, _ in groupby(self.decided(item).ravel().tolist())]
        if not self._letters:
            kept = [n for n in numbers if n != (self.config.get("pad_token_id") or 0)]
            if self.own.has_tokenizer:
                return self.own.tokenizer.decode(kept, skip_special_tokens=False)
            return " ".join(str(self.label(n)) for n in kept)
        letters = (self._letters.get(n, settings.get("unk_token", "<unk>")) for n in numbers)
        space, between = settings.get("word_delimiter_token", "|"), settings.get("phone_delimiter_token", "")
        letters = (x for x, _ in groupby(letters) if x != settings.get("pad_token", "<pad>"))
        blank = settings.get("replace_word_delimiter_char", " ")
        text = between.join(
            blank if x == space else x for x in letters if not (between and x == space)
        ).strip()
        return text.lower() if settings.get("do_lower_case") else text

    def compared(self, original: ItemOutputs, ours: ItemOutputs) -> Counts:
        return words_that_stay(self.described(original), self.described(ours))

    @cached_property
    def _letters(self) -> dict[int, str]:
        """The tokenizers of CTC models exist only in Python, and save their vocabulary alone."""
        if self.own.has_tokenizer:
            return {}
        vocabulary = self.own.files.settings("vocab.json")
        vocabulary = vocabulary.get(self.own.text.get("target_lang") or None, vocabulary)  # type: ignore[arg-type]
        added = {int(n): x["content"] for n, x in self.own.text.get("added_tokens_decoder", {}).items()}
        return added | {number: letter for letter, number in vocabulary.items()}
