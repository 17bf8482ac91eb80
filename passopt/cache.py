"""A bounded store of results by content, a file for each. Nothing waits for a lock, and losing it loses only time."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec import msgpack

from passopt.cache_place import home_folder, make_cache_folder
from passopt.errors import PassoptError, warn
from passopt.storage import attempting, write_atomically

DEFAULT_MAX_BYTES = 2 << 30
_KEEP_SHARE = 0.8  # of the bound, after an eviction
_BLOCK_BYTES = 4096  # a file takes whole blocks of the disk
_CHECKSUM_BYTES = 32
_PACKAGES = ("passopt", "env_service", "ppo", "cli")


def cache_folder() -> Path:
    """Return the user's cache folder, having made it if that is possible."""
    with suppress(OSError):  # whoever writes there says so
        make_cache_folder(home_folder())
    return Path(home_folder())


def cache_key(*parts: object) -> bytes:
    return hashlib.blake2b(msgpack.encode(parts, order="deterministic"), digest_size=20).digest()


def _files_under(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError):
        for entry in os.scandir(folder):
            if entry.is_file():
                yield entry
            elif entry.name != "__pycache__" and entry.is_dir(follow_symlinks=False):
                yield from _files_under(entry.path)


@cache
def code_identity() -> bytes:
    """Return a digest of all of passopt's code and data. A policy's weights count by their name, which is a digest."""
    root, digest = os.path.dirname(os.path.dirname(__file__)), hashlib.sha256()
    for path in sorted(entry.path for package in _PACKAGES for entry in _files_under(f"{root}/{package}")):
        digest.update(os.fsencode(path[len(root) :]) + b"\0")
        if not path.endswith(".npz"):
            with open(path, "rb", buffering=0) as file:
                digest.update(file.readall())
    return digest.digest()


def _blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES)


def _checksum(name: str, value: bytes) -> bytes:
    """Return the checksum of an entry. Its name counts too, so that no entry can stand in for another."""
    return hashlib.sha256(os.fsencode(name) + value).digest()


def _read_entry(path: Path) -> bytes | None:
    """Return the entry's value, or None if it is damaged."""
    content = path.read_bytes()
    checksum, value = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return value if checksum == _checksum(path.name, value) else None


class Cache:
    """Entries in the folder `path`, safe for many threads, processes and users, and for kill -9."""

    def __init__(self, path: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._folder, self._max_blocks = path, _blocks(max_bytes)
        self._ledger = path / "blocks"  # it has a byte for each block in use, so that appending needs no lock
        with attempting(f"use the cache {path}"):
            path.mkdir(parents=True, exist_ok=True)

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key[:1].hex()}/{key.hex()}"

    def get(self, key: bytes) -> bytes | None:
        """Return what was put under `key`, or None if it is missing or damaged."""
        value = None
        with suppress(OSError):
            if (value := _read_entry(path := self._path(key))) is None:
                self._tidy(verify=True)  # all of it now, or each call of a build would warn
            else:
                os.utime(path)
        return value

    def put(self, key: bytes, value: bytes) -> None:
        """Store `value`, if the disk allows."""
        path = self._path(key)
        with suppress(OSError, PassoptError):
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, content := _checksum(path.name, value) + value)
            with open(self._ledger, "ab", buffering=0) as ledger:
                ledger.write(bytes(_blocks(len(content))))
                is_full = ledger.tell() > self._max_blocks
            if is_full:
                self._tidy(verify=False)

    def _tidy(self, verify: bool) -> None:
        """Drop what is damaged, then the least recently used. Raises OSError if another process is at it."""
        with open(self._ledger, "ab") as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
            entries, damaged = [], False
            for path in self._folder.glob("??/*"):
                with suppress(OSError):
                    if verify and path.suffix != ".partial" and _read_entry(path) is None:
                        path.unlink()
                        damaged = True
                    status = path.stat()
                    entries.append((status.st_mtime_ns, _blocks(status.st_size), path))
            used = sum(blocks for _, blocks, _ in entries)
            for _, blocks, path in sorted(entries):
                if used <= _KEEP_SHARE * self._max_blocks:
                    break
                used -= blocks
                with suppress(OSError):
                    path.unlink()
            ledger.truncate(used)
        if damaged:
            warn(f"the cache {self._folder} was damaged, and what is lost will be rebuilt")
