"""Reading and writing users' files: whole or not at all, with errors that name the file."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from passopt.errors import InputError, LimitError, PassoptError

MAX_FILE_BYTES = 1 << 30

Document = TypeVar("Document")
Stamp = tuple[int, int] | None


def stamp(path: str | bytes) -> Stamp:
    """Return the size and time by which a change to a file shows, or None if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@contextmanager
def attempting(action: str, kind: type[PassoptError] = PassoptError) -> Iterator[None]:
    """Turn an OSError into an error of this `kind` that says "cannot `action`", and why."""
    try:
        yield
    except OSError as error:
        raise kind(f"cannot {action}: {error.strerror}") from error


def write_atomically(path: Path, content: bytes, durable: bool = False, like: os.stat_result | None = None) -> None:
    """Replace `path` with `content`, or leave it as it was. With `durable`, that holds after a power cut too.

    With `like`, the file has the times of that one, and is executable if that one is.
    """
    if path.is_char_device() or path.is_fifo():  # /dev/null must stay a device
        path.write_bytes(content)
        return
    partial = path.with_name(f".{os.urandom(16).hex()}.partial")
    try:
        mode = 0o777 if like and like.st_mode & 0o100 else 0o666
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if like:
            os.utime(partial, ns=(like.st_atime_ns, like.st_mtime_ns))
        os.replace(partial, path)
        if durable:  # the new name is part of the folder
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    except OSError as error:
        raise PassoptError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if partial.exists():
            partial.unlink()


def check_destinations(outputs: Iterable[Path], inputs: Iterable[Path], folders_to_come: bool = False) -> None:
    """Refuse an output that cannot be written, or that is also an input or another output."""
    import tempfile  # slow to load, for a launcher that finds its result in the cache

    taken = {os.path.realpath(path): "an input" for path in inputs}
    for path in outputs:
        with attempting(f"write {path}"):
            if path.is_char_device() or path.is_fifo():
                continue
            if path.is_dir():
                raise PassoptError(f"cannot write {path}: it is a folder")
            if role := taken.get(os.path.realpath(path)):
                raise PassoptError(f"will not write {path}: it is also {role}")
            folder = next(filter(Path.exists, path.absolute().parents)) if folders_to_come else path.parent
            tempfile.TemporaryFile(dir=folder).close()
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


def remove_partial_files(folder: Path) -> None:
    """Remove the files that a killed writer left. The caller must know that nobody is writing there."""
    for partial in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        partial.unlink(missing_ok=True)


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    with attempting(f"read {path}", InputError):
        if path.stat().st_size > limit:
            raise LimitError(f"{path} is larger than the limit of {limit >> 20} MiB")
        if path.is_char_device():
            raise InputError(f"cannot read {path}: it is a device, not a file")
        return path.read_bytes()


def parse_json(text: str | bytes, name: str) -> Any:
    """Return the document in `text`, which may begin with a byte-order mark. An error calls it `name`."""
    import json  # slow to load, for a launcher that finds its result in the cache

    try:
        return json.loads(text.encode() if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from error


def read_json(path: Path) -> Any:
    return parse_json(read_bytes(path), str(path))


def read_toml(path: Path) -> dict[str, Any]:
    import tomllib  # slow to load, for a launcher that may have no config

    try:
        return tomllib.loads(read_bytes(path).decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def write_json(path: Path, document: object, durable: bool = False) -> None:
    import json

    write_atomically(path, json.dumps(document, indent=1).encode() + b"\n", durable)


def read_versioned(path: Path, shape: type[Document], kind: str, newest: int) -> Document:
    """Read a JSON file in one of passopt's own formats, and refuse a version past `newest`."""
    return parse_versioned(read_json(path), shape, kind, newest, str(path))


def parse_versioned(document: Any, shape: type[Document], kind: str, newest: int, name: str) -> Document:
    import msgspec  # not at the top: a launcher that passes a call through reads its config and no more

    version = document.get("version") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{name} is not a {kind}: it has no version")
    if version > newest:
        raise InputError(f"{name} is a {kind} of version {version}, and this passopt reads up to {newest}: upgrade it")
    try:
        return msgspec.convert(document, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{name} is not a valid {kind}: {error}") from error
