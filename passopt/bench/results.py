"""Keeping measurements in journals, so that a stopped run can go on, and reporting them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from filelock import FileLock
from tabulate import tabulate

from passopt.errors import InputError
from passopt.storage import attempting, read_bytes

JOURNAL_VERSION = 1

Item = TypeVar("Item")


class _Line(msgspec.Struct):
    version: int
    record: msgspec.Raw


class Journal(Generic[Item]):
    """A file of finished measurements, one to a line, to which several processes may add."""

    def __init__(self, path: Path, shape: type[Item]) -> None:
        self.path = path
        self._decoder = msgspec.json.Decoder(shape, dec_hook=lambda kind, value: kind(value))  # for Counter

    def read(self, **fields: object) -> list[Item]:
        """Return the records that have these values in their `fields`. A last line cut short by a kill is ignored."""
        records = []
        for number, text in enumerate(read_bytes(self.path).split(b"\n")[:-1] if self.path.exists() else [], 1):
            try:
                line = msgspec.json.decode(text, type=_Line)
                if line.version > JOURNAL_VERSION:
                    raise InputError(f"{self.path} has results of version {line.version}: upgrade passopt")
                records.append(self._decoder.decode(line.record))
            except (msgspec.DecodeError, UnicodeError) as error:
                raise InputError(f"line {number} of {self.path} is not a result: {error}") from error
        return [each for each in records if all(getattr(each, name) == value for name, value in fields.items())]

    def append(self, record: Item) -> None:
        line = msgspec.json.encode({"version": JOURNAL_VERSION, "record": record}) + b"\n"
        with attempting(f"write {self.path}"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.name}.lock")), self.path.open("a+b") as file:
                file.seek(max(0, file.tell() - 1))
                if file.read(1) not in (b"", b"\n"):
                    file.seek(0)
                    file.truncate(file.read().rfind(b"\n") + 1)
                file.write(line)


@dataclass(frozen=True)
class Report:
    """One subject's results, for people and for programs."""

    markdown: str
    figures: object  # for JSON
    plot: bytes | None = None


def markdown_table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    align = ["left", *["right"] * (len(headers) - 1)]
    return str(tabulate(rows, headers, tablefmt="pipe", disable_numparse=True, colalign=align if rows else None))
