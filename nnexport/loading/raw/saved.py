"""A model's configuration, tokenizer, processor and labels, read from their folder once."""

import json
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnexport.loading.messages import explained

RECOPY = "Copy the whole folder again."
SENTENCE_SETTINGS = "config_sentence_transformers.json"
TOKENIZER_FILE, TEMPLATE_FILE = "tokenizer.json", "chat_template.jinja"
USUAL_FILES = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "tokenizer_config.json"),
    *(SENTENCE_SETTINGS, TOKENIZER_FILE, TEMPLATE_FILE, "labels.txt", "vocab.json"),
)


class SavedFiles:
    """The bytes of the usual files and of `others`. `folder` is kept only to name it in messages."""

    def __init__(self, folder: Path, others: Collection[str] = ()) -> None:
        self.folder = folder
        with explained(f"Cannot read {folder}", RECOPY):
            files = (folder / name for name in {*USUAL_FILES, *others})
            self.contents = {file.name: file.read_bytes() for file in files if file.is_file()}

    def settings(self, name: str) -> dict[str, Any]:
        """Empty if there was no such file."""
        with explained(f"Cannot read {self.folder / name}", RECOPY):
            return dict(json.loads(self.contents.get(name, b"{}")))

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """A temporary copy, for transformers, which loads from folders."""
        with tempfile.TemporaryDirectory(prefix="nnexport-") as folder:
            for name, content in self.contents.items():
                Path(folder, name).write_bytes(content)
            yield Path(folder)
