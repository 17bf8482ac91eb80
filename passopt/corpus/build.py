"""Compiling source files into a corpus, with duplicate functions dropped."""

import hashlib
import shutil
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from tqdm import tqdm

from passopt.cache import cache_key
from passopt.compiler.command import arguments_in, words_of
from passopt.compiler.flags import reason_to_decline
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import load_unit
from passopt.corpus.projects import PROJECTS, SPLITS, SourceFile, source_files
from passopt.corpus.store import Corpus, CorpusEntry, Manifest, store_blob
from passopt.corpus.targets import TARGETS
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError
from passopt.objectives.size import SizeObjective
from passopt.storage import attempting, read_bytes, write_atomically

_SECOND_TARGETS = ("thumb2", "aarch64", "thumb2", "riscv32")
_PREPROCESSOR_WITH_VALUE = ("-I", "-isystem", "-idirafter", "-iquote", "-include", "-D", "-U")


def standard_sources(splits: Sequence[str] = SPLITS) -> list[SourceFile]:
    """Return held-out files for every target, and training files for x86-64 and one other, to halve the time."""
    sources = []
    for project in PROJECTS:
        for target in TARGETS if project.split in splits else ():
            for source in source_files(project, target):
                second = _SECOND_TARGETS[zlib.crc32(source.name.encode()) % len(_SECOND_TARGETS)]
                if project.split != "training" or target in ("x86-64", second):
                    sources.append(source)
    return sources


def _code_generation_flags(flags: Iterable[str]) -> tuple[str, ...]:
    """Return `flags` less the preprocessor's. IR needs none, and a manifest should not have local paths."""
    return words_of(each for each in arguments_in(flags) if each.name not in _PREPROCESSOR_WITH_VALUE)


def _compile(source: SourceFile, folder: Path, compiler: Compiler, pool: EnginePool) -> CorpusEntry:
    if reason := reason_to_decline(source.flags):
        raise InputError(reason)
    unit = load_unit(source.path, source.flags, compiler, pool, directory=source.directory)
    objective = SizeObjective(unit, pool)
    functions = objective.staged(objective.first_plan()).functions.values() if unit.baseline.functions else ()
    return CorpusEntry(
        project=source.project,
        split=source.split,
        name=source.name,
        target=source.target,
        flags=_code_generation_flags(unit.flags),
        bitcode=store_blob(folder, unit.bitcode),
        baseline=store_blob(folder, unit.baseline.content),
        baseline_bytes=unit.baseline.size,
        frames=dict(unit.baseline.frames),
        functions={f.name: f.digest.hex() for f in functions if "optnone" not in f.attributes},
    )


def _without_duplicates(entries: Sequence[CorpusEntry]) -> list[CorpusEntry]:
    """Keep each function once for each target. Held-out splits come first, so nothing in them is trained on."""
    owners: dict[str, str] = {}  # the split that has a body, or an inline function by that name
    seen: set[tuple[str, str]] = set()
    kept = []
    for entry in sorted(entries, key=lambda entry: -SPLITS.index(entry.split)):
        functions = {}
        for name, digest in entry.functions.items():
            marks = (digest, name) if name.startswith(("_ZNSt", "_ZNKSt", "_ZSt")) else (digest,)
            if (entry.target, digest) not in seen and all(
                owners.setdefault(m, entry.split) == entry.split for m in marks
            ):
                seen.add((entry.target, digest))
                functions[name] = digest
        kept.append(msgspec.structs.replace(entry, functions=functions))
    return kept


def build_corpus(
    sources: Sequence[SourceFile], folder: Path, compiler: Compiler, pool: EnginePool
) -> tuple[Corpus, dict[str, str]]:
    """Build or rebuild the corpus in `folder`. Return it, and why each file that was left out failed."""
    notes = folder / "partial"  # so that an interrupted build goes on where it was
    with attempting(f"write {folder}", InputError):
        (folder / "blobs").mkdir(parents=True, exist_ok=True)
        notes.mkdir(exist_ok=True)
    failures: dict[str, str] = {}

    def entry_for(source: SourceFile) -> CorpusEntry | None:
        try:
            content = hashlib.sha256(read_bytes((source.directory or Path()) / source.path)).digest()
            note = notes / cache_key(repr(source), content, compiler.identity, pool.info.name).hex()
            if not note.exists():
                write_atomically(note, msgspec.json.encode(_compile(source, folder, compiler, pool)))
            return msgspec.json.decode(read_bytes(note), type=CorpusEntry)
        except (InputError, CompileFailure) as error:
            failures[f"{source.project}/{source.name} ({source.target})"] = str(error)
            return None

    threads = ThreadPoolExecutor(pool.jobs)
    try:
        built = list(tqdm(threads.map(entry_for, sources), "compiling", len(sources), unit="file", disable=None))
    finally:
        threads.shutdown(cancel_futures=True)
    entries = _without_duplicates([entry for entry in built if entry and entry.functions])
    if not entries:
        raise InputError(f"no function to train on: {next(iter(failures.values()), 'the sources define none')}")
    corpus = Corpus(folder, Manifest(compiler=compiler.version, entries=tuple(entries)))
    corpus.save()
    shutil.rmtree(notes)
    return corpus, failures
