"""What a table's cells say: a number, in either decimal mark, or a label."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from nnexport.errors import InputError
from nnexport.loading.messages import shown

_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # its mark may set off thousands
_FRACTION = re.compile(r"[-+]?\d*([.,])\d+([eE][-+]?\d+)?")
_WORDS = {"": "nan", "na": "nan", "n/a": "nan", "true": "1", "false": "0"}


class Numbers(NamedTuple):
    mark: str | None  # the decimal mark; None if the table does not show it

    @classmethod
    def of(cls, cells: Iterable[str], separator: str | None) -> "Numbers":
        """Semicolons are the separator of countries that write 88.000 for 88 thousand."""
        marks = {x[1] for cell in cells if (x := _FRACTION.fullmatch(cell)) and not _EITHER.fullmatch(cell)}
        return cls("," if "," in marks else "." if marks or separator != ";" else None)

    def read(self, cell: str, column: str, place: str, remedy: str) -> float:
        """An empty cell is a missing value."""
        spelled = cell.replace(".", "?").replace(",", ".") if self.mark == "," else cell
        if not self.mark and _EITHER.fullmatch(cell):
            raise self._refusal(cell, column, place, remedy)
        try:
            return float(_WORDS.get(cell.lower(), spelled))
        except ValueError:
            raise self._refusal(cell, column, place, remedy) from None

    def _refusal(self, cell: str, column: str, place: str, remedy: str) -> InputError:
        holds = f"The column {shown(column)} holds '{shown(cell)}' in {place}"
        if _EITHER.fullmatch(cell):
            return InputError(
                f"{holds}, whose mark could set off thousands or decimals. Save the numbers without a "
                "thousands separator, with a decimal point, and with commas between the columns."
            )
        return InputError(f"{holds}, which is not a plain number such as 1234{self.mark or '.'}5. {remedy}")


def label_in(cell: str, place: str) -> str:
    """The cell itself, except that SQuAD's answers become a JSON list of their texts."""
    if re.match(r"\[?\{'(text|answer_start)':|\['.*'\]\Z", cell, re.DOTALL):
        raise InputError(
            f"The label in {place} is a list or a dict as Python prints it. Save the table as .jsonl."
        )
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if cell.startswith(("{", "[{")):
            answers = json.loads(cell)
            texts = answers["text"] if isinstance(answers, dict) else [x["text"] for x in answers]
            return texts if isinstance(texts, str) else json.dumps(texts, ensure_ascii=False)
    return cell
