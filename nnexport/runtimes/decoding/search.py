"""The decoding loops: token by token in a batch, with guessed tokens for one row, and beam search."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from nnexport.runtimes.decoder import Decoder
from nnexport.runtimes.decoding.continuation import Continuation, check_finite, log_softmax
from nnexport.tensors import Batch

_MATCHES = (4, 3, 2)  # the lengths of an ending that is looked up; a single token matches too often
_FIRST_GUESS = 3  # tokens, unless the text has been following the looked-up passage for as many
_WORTH_GUESSING, _MEMORY = 0.35, 0.75  # the least recent share of right guesses; the weight of older ones


def decode(
    decoder: Decoder,
    rows: Sequence[Continuation],
    others: Batch,
    on_token: Callable[[int], object] = lambda _: None,
) -> None:
    """Fill in each row's new tokens. `others` are the encoder's inputs. `on_token` follows a single row."""
    options, groups = rows[0].options, defaultdict[int | None, list[int]](list)
    # Rows go in step, so the longest prompt is fed on until the longest answer has ended.
    longest = max(len(row.prompt) for row in rows) + max(row.limit for row in rows) - 1
    can_pad = decoder.takes_padding and longest <= (decoder.generation.context or longest)
    for number, row in enumerate(rows):
        key = number if options.num_beams > 1 else None if can_pad else len(row.prompt)
        groups[key] += [number] * (not row.done)
    for numbers in filter(None, groups.values()):
        first, own = rows[numbers[0]], decoder.rows_of(others, numbers * options.num_beams)
        if options.num_beams > 1:
            first.new = _beam_search(decoder, first, own)
            for token in first.new:
                on_token(token)
        elif numbers[1:]:
            _in_step(decoder, [rows[n] for n in numbers], own)
        else:
            _with_guesses(decoder, first, own, on_token)


def _in_step(decoder: Decoder, rows: Sequence[Continuation], others: Batch) -> None:
    lengths = np.array([len(row.prompt) for row in rows])
    mask = np.arange(lengths.max()) >= lengths.max() - lengths[:, None]
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate([row.prompt for row in rows])
    decoding = decoder.start(others, len(rows), mask.shape[1] + max(row.limit for row in rows))
    logits = decoding.feed(tokens, mask)
    while True:
        for row, own in zip(rows, logits[:, 0], strict=True):
            if not row.done:
                row.extend(own)
        if all(row.done for row in rows):
            return
        logits = decoding.feed(np.array([row.new[-1:] for row in rows]))


def _with_guesses(
    decoder: Decoder, row: Continuation, others: Batch, on_token: Callable[[int], object]
) -> None:
    """Prompt lookup (Saxena, 2023). One pass scores the guessed tokens too, for little more than one step.

    Every token is still chosen from the model's own scores. A guess only decides whether the scores for the
    position after it are at hand, so a wrong one changes neither the text nor the distribution.
    """
    most = row.options.prompt_lookup_num_tokens if decoder.can_rewind else 0
    lookup = _Guesser([token for token in row.source if token < decoder.generation.vocabulary] + row.prompt)
    decoding = decoder.start(others, 1, len(row.prompt) + row.limit)
    logits, guess = decoding.feed(np.array([row.prompt])), list[int]()
    while True:
        for scores in logits[0]:
            on_token(token := row.extend(scores))
            if row.done:
                return
            lookup.add(token)
            if guess[:1] != [token]:
                break
            del guess[0]
        decoding.rewind(len(guess))
        guess = lookup.guess(min(most, row.limit - len(row.new) - 1), decoder.generation.guess_cost)
        logits = decoding.feed(np.array([[token, *guess]]), keep=1 + len(guess))


class _Guesser:
    """Guesses that the text goes on as it did where its last few tokens stood before."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self._after = list[int](), dict[tuple[int, ...], int]()
        self._place: int | None = None  # of the token that is expected next
        self._streak = 0
        for token in tokens:
            self._append(token)
        self._success = 0.5

    def add(self, token: int) -> None:
        """It keeps count while it does not guess too, so it knows when to begin again."""
        if self._place is not None:
            is_right = self._tokens[self._place] == token
            self._success = _MEMORY * self._success + (1 - _MEMORY) * is_right
            self._streak = self._streak + 1 if is_right else 0
        self._append(token)

    def guess(self, most: int, cost: float) -> list[int]:
        """Each guessed token takes `cost` steps, and spares one if it and those before it are right."""
        count = min(max(_FIRST_GUESS, self._streak), most)
        spared = sum(self._success**n for n in range(1, count + 1))
        if self._place is None or self._success < _WORTH_GUESSING or spared < cost * count:
            return []
        return self._tokens[self._place : self._place + count]

    def _append(self, token: int) -> None:
        self._tokens.append(token)
        endings = [tuple(self._tokens[-length:]) for length in _MATCHES]
        if self._streak and self._place is not None:
            self._place += 1
        else:
            self._place = next((self._after[x] for x in endings if x in self._after), None)
        self._after.update(dict.fromkeys(endings, len(self._tokens)))


def _beam_search(decoder: Decoder, row: Continuation, others: Batch) -> list[int]:
    """A finished answer's score is its log-probability over its length to the power of `length_penalty`."""
    options, width = row.options, row.options.num_beams
    decoding = decoder.start(others, width, len(row.prompt) + row.limit)
    logits = decoding.feed(np.array([row.prompt] * width))
    beams, finished = [(np.float32(0), list[int]())], list[tuple[float, list[int]]]()
    for length in range(1, row.limit + 1):
        scores = zip(beams, log_softmax(logits[:, 0]), strict=False)
        totals = np.stack([total + row.scores(own, new) for (total, new), own in scores])
        check_finite(totals.max())
        wanted = min(max(2, 1 + len(options.stop)) * width, totals.size)  # enough that `width` can go on
        best = np.argpartition(-totals.ravel(), wanted - 1)[:wanted]
        going_on = []
        for rank, place in enumerate(best[np.argsort(-totals.flat[best])].tolist()):
            (parent, token), total = divmod(place, totals.shape[1]), totals.flat[place]
            if total > -np.inf and not row.ends(new := [*beams[parent][1], token]):
                going_on.append((parent, total, new))
            elif total > -np.inf and rank < width:
                finished.append((total / length**options.length_penalty, new))
        finished = sorted(finished, key=lambda entry: -entry[0])[:width]
        if not going_on or (len(finished) == width and _is_settled(row, going_on[0][1], length, finished)):
            break
        beams = [(total, new) for _, total, new in going_on[:width]]
        filled = (going_on[:width] + going_on[:1] * width)[:width]
        decoding.reorder([parent for parent, _, _ in filled])
        logits = decoding.feed(np.array([new[-1:] for _, _, new in filled]))
    return finished[0][1]


def _is_settled(row: Continuation, best: float, length: int, finished: list[tuple[float, list[int]]]) -> bool:
    """Whether the best open beam is not expected to replace a finished answer."""
    options = row.options
    length = row.limit if options.early_stopping == "never" and options.length_penalty > 0 else length
    return options.early_stopping is True or best / length**options.length_penalty <= finished[-1][0]
