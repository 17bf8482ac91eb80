"""Checking where results will go before any time is spent on them."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from passopt.errors import PassoptError
from passopt.storage import write_atomically


def check_destinations(outputs: Iterable[Path], inputs: Iterable[Path], folders_to_come: bool = False) -> None:
    """Refuse an output that cannot be written, or that is also an input or another output."""
    taken = {os.path.realpath(path): "an input" for path in inputs}
    for path in outputs:
        try:
            if path.is_char_device() or path.is_fifo():
                continue
            if path.is_dir():
                raise PassoptError(f"cannot write {path}: it is a folder")
            if role := taken.get(os.path.realpath(path)):
                raise PassoptError(f"will not write {path}: it is also {role}")
            folder = next(filter(Path.exists, path.absolute().parents)) if folders_to_come else path.parent
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise PassoptError(f"cannot write {path}: {error.strerror}") from error
        taken[os.path.realpath(path)] = "another output"


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Write the files in order. If one fails, none that is new is left."""
    new = [path for path in contents if not os.path.lexists(path)]
    try:
        for path, content in contents.items():
            with suppress(OSError):  # the write then fails, and says why
                path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
    except PassoptError:
        for path in new:
            with suppress(OSError):
                path.unlink()
        raise
