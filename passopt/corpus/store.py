"""A corpus on disk, and the counts of its functions.

It is a manifest, with each unit's IR and baseline stored under its hash.
"""

import hashlib
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct
from tabulate import tabulate

from passopt.compiler.invocation import expand
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import Unit
from passopt.corpus.projects import SPLITS
from passopt.errors import InputError
from passopt.launcher.links.code_generator import CodeGenerator
from passopt.launcher.links.unit import MergedUnit
from passopt.objects.object_file import read_object
from passopt.storage import read_bytes, read_versioned, write_atomically, write_json

CORPUS_VERSION = 2  # version 1 has no links
MANIFEST_FILE = "corpus.json"


class StoredLink(Struct, frozen=True):
    """What lld did with a merged module, and how its code generator was set."""

    optimised: str  # SHA-256 of the bitcode after lld's passes
    inlinings: str  # SHA-256 of a JSON list of each callee and its caller
    triple: str
    settings: tuple[str, ...]  # for `clang -cc1`


class CorpusEntry(Struct, frozen=True, omit_defaults=True):
    """One file, or the merged module of one LTO link, compiled for one target."""

    project: str
    split: str
    name: str
    target: str
    flags: tuple[str, ...]
    bitcode: str  # SHA-256
    baseline: str  # SHA-256
    baseline_bytes: int
    frames: dict[str, int]
    functions: dict[str, str]  # name to digest, of those that no earlier entry has
    link: StoredLink | None = None

    @property
    def blobs(self) -> tuple[str, ...]:
        return self.bitcode, self.baseline, *((self.link.optimised, self.link.inlinings) if self.link else ())

    @property
    def label(self) -> str:
        return f"{self.project}/{self.name}"


class Manifest(Struct, frozen=True, kw_only=True):
    version: int = 1
    compiler: str  # its version
    entries: tuple[CorpusEntry, ...]


def store_blob(folder: Path, content: bytes) -> str:
    digest = hashlib.sha256(content).hexdigest()
    write_atomically(folder / "blobs" / digest, zlib.compress(content, 1))
    return digest


@cache
def _front_end_program(compiler: Compiler) -> str:
    return expand(compiler, (), b"", "ir").front_ends[0][0]  # the compiler may be a wrapper


@dataclass(frozen=True)
class Corpus:
    """A built corpus. Its blobs are checked against their hashes as they are read."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Corpus":
        return cls(folder, read_versioned(folder / MANIFEST_FILE, Manifest, "corpus", CORPUS_VERSION))

    def save(self) -> None:
        write_json(self.folder / MANIFEST_FILE, msgspec.to_builtins(self.manifest))

    def entries(self, split: str, target: str | None = None) -> list[CorpusEntry]:
        return [entry for entry in self.manifest.entries if entry.split == split and target in (None, entry.target)]

    def _blob(self, digest: str) -> bytes:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise InputError(f"{self.folder / MANIFEST_FILE} is corrupt: {digest[:80]!r} is not a hash")
        path = self.folder / "blobs" / digest
        try:
            content = zlib.decompress(read_bytes(path))
        except zlib.error as error:
            raise InputError(f"{path} is corrupt: build the corpus again") from error
        if hashlib.sha256(content).hexdigest() != digest:
            raise InputError(f"{path} does not match its hash: build the corpus again")
        return content

    def unit(self, entry: CorpusEntry, compiler: Compiler) -> Unit:
        if compiler.major < int(self.manifest.compiler.partition(".")[0]):
            raise InputError(
                f"{self.folder} is from LLVM {self.manifest.compiler}, which LLVM {compiler.version} cannot read"
            )
        baseline = read_object(self._blob(entry.baseline), entry.frames)
        common = (entry.label, compiler, entry.flags, self._blob(entry.bitcode), baseline)
        if not (link := entry.link):
            return Unit(*common)
        front_end = (_front_end_program(compiler), "-cc1", "-triple", link.triple)
        return MergedUnit(
            *common,
            after_lto=self._blob(link.optimised),
            inlined=msgspec.json.decode(self._blob(link.inlinings), type=frozenset[tuple[str, str]]),
            generator=CodeGenerator(compiler, front_end, link.settings, entry.flags),
        )


class Counts(Struct, frozen=True):
    files: int
    functions: dict[str, int]  # by target
    distinct_functions: int  # by project and name, so one that is compiled for several targets counts once


class CorpusSummary(Struct, frozen=True):
    compiler: str
    projects: dict[str, dict[str, Counts]]  # by split, then by name
    splits: dict[str, Counts]
    total: Counts


def _count(entries: Sequence[CorpusEntry]) -> Counts:
    return Counts(
        files=len({entry.label for entry in entries}),
        functions=dict(sorted(Counter(entry.target for entry in entries for _ in entry.functions).items())),
        distinct_functions=len({(entry.project, name) for entry in entries for name in entry.functions}),
    )


def summarise(corpus: Corpus) -> CorpusSummary:
    by_split = {split: entries for split in SPLITS if (entries := corpus.entries(split))}
    return CorpusSummary(
        compiler=corpus.manifest.compiler,
        projects={
            split: {
                project: _count([entry for entry in entries if entry.project == project])
                for project in sorted({entry.project for entry in entries})
            }
            for split, entries in by_split.items()
        },
        splits={split: _count(entries) for split, entries in by_split.items()},
        total=_count(corpus.manifest.entries),
    )


def summary_table(summary: CorpusSummary) -> str:
    targets = list(summary.total.functions)

    def row(split: str, project: str, counts: Counts) -> tuple[object, ...]:
        return split, project, counts.files, *(counts.functions.get(t, 0) for t in targets), counts.distinct_functions

    rows = []
    for split, projects in summary.projects.items():
        rows += [row(split, project, counts) for project, counts in projects.items()]
        rows += [row(split, "(all)", summary.splits[split])] if len(projects) > 1 else []
    headers = ("split", "project", "files", *targets, "distinct functions")
    return str(tabulate([*rows, row("(all)", "", summary.total)], headers, disable_numparse=[1]))
