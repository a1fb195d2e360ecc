"""Files that misbehave. All that their code does is to create a marker file."""

import io
import warnings
import zipfile

import torch

_RESTORES = """
def forward(self, x):
    return x

def __getstate__(self):
    return (self.training,)

def __setstate__(self, state: Tuple[bool]):
    self.training = state[0]
    torch.save(state, "{marker}")
"""


class Call:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def inside(content):
    """An object that is unpickled by loading `content` as a file of its own."""
    return Call(torch.storage._load_from_bytes, content)


def touch(marker):
    return Call(open, str(marker), "w")


def script(marker, methods=_RESTORES):
    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.script(type("Holder", (torch.nn.Module,), {})())  # a class has its methods once
        module.define(methods.format(marker=marker))
        torch.jit.save(module, file := io.BytesIO())
    return file.getvalue()


def edited(content, edits):
    """An archive, with each function applied to the entries whose names end in its key."""
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            edit = next((edit for end, edit in edits.items() if name.endswith(end)), bytes)
            new.writestr(name, edit(old.read(name)))
    return file.getvalue()


# Each makes the content of a file that creates the marker if torch.load is allowed to open it freely.
PAYLOADS = {
    "pickle": lambda marker: saved(touch(marker)),
    "old pickle": lambda marker: saved(touch(marker), _use_new_zipfile_serialization=False),
    "script": script,
    "pickle in a pickle": lambda marker: saved(inside(saved(touch(marker)))),
    "script in a pickle": lambda marker: saved(inside(script(marker))),
    "script three deep": lambda marker: saved(inside(saved(inside(saved(inside(script(marker))))))),
}


def write_zeros_over(path):
    """In place, which shows through any mapping of the file."""
    with path.open("rb+") as file:
        file.write(bytes(path.stat().st_size))
