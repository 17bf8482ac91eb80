"""Reading and writing users' files: whole or not at all, with errors that name the file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from passopt.errors import InputError, LimitError, PassoptError

MAX_FILE_BYTES = 1 << 30

Document = TypeVar("Document")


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


def remove_partial_files(folder: Path) -> None:
    """Those that a killed writer left. The caller must know that nobody is writing there."""
    for partial in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        partial.unlink(missing_ok=True)


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise LimitError(f"{path} is larger than the limit of {limit >> 20} MiB")
        if path.is_char_device():
            raise InputError(f"cannot read {path}: it is a device, not a file")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_json(path: Path) -> Any:
    import json  # slow to load, for a launcher that finds its result in the cache

    try:
        return json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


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
    """A JSON document of one of passopt's own formats."""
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
