"""Where a pretrained model's files lie: in a folder, or on the Hugging Face hub at one commit."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

from nnexport.loading.messages import explained

# A suffix starts with a letter, which tells "model.pt2" from "Qwen2.5-0.5B".
_FILE_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]*$")
_HUB_NAME = re.compile(r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LOOKUP_SECONDS = 5


@dataclass(frozen=True)
class Repository:
    name: str
    commit: str | None = None  # None for a folder, and for the hub's main branch wherever it stands

    @property
    def is_folder(self) -> bool:
        return self.commit is None and Path(self.name).is_dir()

    @property
    def title(self) -> str:
        return (Path(self.name).resolve() if self.is_folder else Path(self.name)).name

    def file(self, name: str) -> Path | None:
        """None if there is no such file."""
        if self.is_folder:
            return Path(self.name, name) if Path(self.name, name).is_file() else None
        import huggingface_hub as hub

        if (cached := hub.try_to_load_from_cache(self.name, name, revision=self.commit)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        with explained(f"Cannot download {name} of {self.name}", "Check the connection."):
            try:
                return Path(hub.hf_hub_download(self.name, name, revision=self.commit))
            except hub.errors.EntryNotFoundError:
                return None

    def file_names(self) -> list[str]:
        """Empty if the hub does not answer."""
        if self.is_folder:
            return [file.name for pattern in ("*", "*/*") for file in Path(self.name).glob(pattern)]
        import huggingface_hub as hub

        try:
            info = hub.model_info(self.name, revision=self.commit, timeout=_LOOKUP_SECONDS)
        except Exception:  # the errors of the hub and of its HTTP client share no other base
            return []
        return [file.rfilename for file in info.siblings or ()]


def could_be_hub_name(given: str) -> bool:
    """False for what looks like a mistyped path, which should fail at once and stay off the network."""
    parts = _HUB_NAME.fullmatch(given)
    # The libraries would open a folder of that name, and ignore the revision.
    if not parts or Path(parts["name"]).exists() or any(map(_FILE_SUFFIX.search, (given, parts["name"]))):
        return False
    if _COMMIT.fullmatch(parts["revision"] or ""):
        return True
    if "/" in given:
        return not Path(given).parent.is_dir()
    stems = [entry.stem for entry in Path.cwd().iterdir() if entry.suffix != ".nnexport"]
    return not difflib.get_close_matches(given, stems, cutoff=0.85)


def open_repository(given: str) -> Repository:
    """A folder, or NAME or NAME@REVISION. A branch is looked up once, so all files come from one commit."""
    if Path(given).is_dir():
        return Repository(given)
    import huggingface_hub as hub

    name, _, revision = given.partition("@")
    what = "that name and revision" if revision else "that name"
    remedy = "Check the spelling, the connection and, for a private model, that you are logged in."
    with explained(f"{given} is not a file, and the Hugging Face hub gave no model of {what}", remedy):
        revision = revision or "main"
        if not isinstance(hub.try_to_load_from_cache(name, "config.json", revision=revision), str):
            # One request with a short timeout, where a download would retry for half a minute.
            url = hub.hf_hub_url(name, "config.json", revision=revision)
            hub.get_hf_file_metadata(url, timeout=_LOOKUP_SECONDS)
        config = hub.hf_hub_download(name, "config.json", revision=revision, etag_timeout=_LOOKUP_SECONDS)
    return Repository(name, Path(config).parent.name)  # the hub's cache has a folder for each commit
