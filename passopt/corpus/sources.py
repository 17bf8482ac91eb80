"""Building corpora: the standard one, the small built-in one, and those of a user's own sources.

Duplicate functions are dropped. What `--corpus` names is compiled once, into the cache folder.
"""

import hashlib
import math
import os
import platform
import re
import shutil
import sys
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
from filelock import FileLock
from msgspec.structs import replace
from tqdm import tqdm

from passopt import __version__
from passopt.cache import cache_folder, cache_key, code_identity
from passopt.compiler.command import LANGUAGES, arguments_in, words_of
from passopt.compiler.compile_commands import DATABASE_FILE, CompileCommand, read_compile_commands
from passopt.compiler.flags import reason_to_decline, without_side_effects
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import MAX_INPUT_BYTES, Unit, language_of, load_unit
from passopt.corpus.links import Linker, SourceLink, source_links
from passopt.corpus.projects import PROJECTS, PROJECTS_BY_NAME, SPLITS, Project, SourceFile, source_files
from passopt.corpus.store import CORPUS_VERSION, MANIFEST_FILE, Corpus, CorpusEntry, Manifest, StoredLink, store_blob
from passopt.corpus.targets import CORPUS_TARGETS, TARGETS, WASM, target_flags
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError, LimitError, warn
from passopt.objectives.size import SizeObjective
from passopt.objects.contents import Processor
from passopt.storage import attempting, read_bytes, write_atomically

_MAIN_TARGETS = ("x86-64", "thumb2", "riscv32")
_ROTA = (*_MAIN_TARGETS, "cortex-m0", *_MAIN_TARGETS, "aarch64", *_MAIN_TARGETS, "cortex-m0")
_WASM_ONE_IN = 2  # training files are compiled for WebAssembly too
_PREPROCESSOR_WITH_VALUE = ("-I", "-isystem", "-idirafter", "-iquote", "-include", "-D", "-U")
MAX_FILES = 50_000
_ONE_IN = 5  # files, or functions where there are fewer files than this, go to development
_BUILT_IN_FILES = 220
_BUILT_IN_DEVELOPMENT = ("locale", "misc", "passwd", "search", "stdlib", "time")  # folders of musl's src
_FAILURES_SHOWN = 5
_CHECKSUM_FILE = "checksum"
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".inc", ".def")
_NOT_FOR_TRAINING = re.compile(r"-O(\d*|g|fast)|-flto.*|-gsplit-dwarf.*")
_TARGET_NAMES: dict[str, str] = {Processor.X86_64: "x86-64", Processor.ARM: "thumb2", Processor.X86_32: "i386"}
_ARCHITECTURES = {"x86.64.*|amd64": "x86-64", "arm64|aarch64": "aarch64", "(arm|thumb).*": "thumb2", "i.86": "i386"}


def _spread(project: Project) -> list[SourceFile]:
    """Return a training project's largest files, each for the few targets that its name draws from the rota."""
    versions: dict[str, dict[str, SourceFile]] = defaultdict(dict)
    for target in project.targets:
        for source in source_files(project, target):
            versions[source.name][target] = source
    sizes = {name: next(iter(each.values())).path.stat().st_size for name, each in versions.items()}
    sources = []
    for name in sorted(sorted(sizes, key=lambda name: (-sizes[name], name))[: project.most_files]):
        first = zlib.crc32(name.encode()) % len(_ROTA)
        drawn = dict.fromkeys(target for target in _ROTA[first:] + _ROTA[:first] if target in versions[name])
        sources += [versions[name][target] for target in list(drawn)[: project.targets_per_file]]
        sources += [versions[name][WASM]] if WASM in versions[name] and first % _WASM_ONE_IN == 0 else []
    return sources


def standard_sources() -> list[SourceFile | SourceLink]:
    """Return held-out files for every target, training files for a few targets each, and then the links."""
    sources: list[SourceFile | SourceLink] = []
    for project in PROJECTS:
        if project.split == "training":
            sources += _spread(project)
        else:
            sources += [source for target in TARGETS for source in source_files(project, target)]
    return [*sources, *source_links()]


def _code_generation_flags(flags: Iterable[str]) -> tuple[str, ...]:
    """Return `flags` less the preprocessor's. IR needs none, and a manifest should not have local paths."""
    return words_of(each for each in arguments_in(flags) if each.name not in _PREPROCESSOR_WITH_VALUE)


def _compile(source: SourceFile | SourceLink, folder: Path, linker: Linker) -> CorpusEntry:
    pool, link = linker.pool, None
    unit: Unit
    if isinstance(source, SourceLink):
        unit = merged = linker.unit(source)
        link = StoredLink(
            optimised=store_blob(folder, merged.after_lto),
            inlinings=store_blob(folder, msgspec.json.encode(sorted(merged.inlined))),
            triple=merged.generator.front_end[-1],
            settings=merged.generator.settings,
        )
    elif reason := reason_to_decline(source.flags):
        raise InputError(reason)
    else:
        unit = load_unit(source.path, source.flags, linker.compiler, pool, directory=source.directory)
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
        functions={
            f.name: f.digest.hex()
            for f in functions
            if "optnone" not in f.attributes and f.name not in objective.frozen
        },
        link=link,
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
    sources: Sequence[SourceFile | SourceLink], folder: Path, compiler: Compiler, pool: EnginePool
) -> tuple[Corpus, dict[str, str]]:
    """Build or rebuild the corpus in `folder`. Return it, and why each file that was left out failed."""
    notes = folder / "partial"  # so that an interrupted build goes on where it was
    with attempting(f"write {folder}", InputError):
        (folder / "blobs").mkdir(parents=True, exist_ok=True)
        notes.mkdir(exist_ok=True)
    failures: dict[str, str] = {}
    linker = Linker(compiler, pool)

    def entry_for(source: SourceFile | SourceLink) -> CorpusEntry | None:
        try:
            files = source.files if isinstance(source, SourceLink) else (source,)
            content = [hashlib.sha256(read_bytes((file.directory or Path()) / file.path)).digest() for file in files]
            note = notes / cache_key(repr(source), content, compiler.identity, pool.info.name).hex()
            if not note.exists():
                write_atomically(note, msgspec.json.encode(_compile(source, folder, linker)))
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
    version = CORPUS_VERSION if any(entry.link for entry in entries) else 1  # which older releases can read
    corpus = Corpus(folder, Manifest(version=version, compiler=compiler.version, entries=tuple(entries)))
    corpus.save()
    shutil.rmtree(notes)
    return corpus, failures


def target_name(target: str) -> str:
    """Return what a corpus calls the machine of a triple. The corpus's own names stand for themselves."""
    machine = target if target in CORPUS_TARGETS else target.partition("-")[0]
    return next((name for pattern, name in _ARCHITECTURES.items() if re.fullmatch(pattern, machine)), machine)


def _built_in_sources(target: str | None) -> list[SourceFile]:
    """Return musl's largest files. It brings its own headers, so they build with no system compiler."""
    musl = PROJECTS_BY_NAME["musl"]
    root, name = musl.root(), target_name(target or platform.machine())
    if name == WASM or name not in (*CORPUS_TARGETS, "riscv64"):
        raise InputError(f"the built-in corpus has no headers for {target or name}: name your own code with --corpus")
    assert musl.target_extras
    machine = [f"--target={CORPUS_TARGETS[target].triple if target in CORPUS_TARGETS else target}"] if target else []
    flags = (*machine, *musl.target_extras(root, name), *musl.flags.split(), "-DNDEBUG", "-w")
    files = [path for path in root.glob(musl.files) if not any(map(path.match, musl.without.split()))]
    sources = []
    for path in sorted(files, key=lambda path: (-path.stat().st_size, path))[:_BUILT_IN_FILES]:
        split = "development" if path.parent.name in _BUILT_IN_DEVELOPMENT else "training"
        sources.append(SourceFile(musl.name, split, path, path.relative_to(root).as_posix(), name, flags))
    return sources


def _is_source(path: Path) -> bool:
    return path.suffix.lower() in LANGUAGES


def _database_flags(command: CompileCommand) -> tuple[str, ...]:
    """Return the build's flags, less those that optimise for speed or would write into its folder."""
    language = language_of(command.source, command.flags)
    cross = re.fullmatch(r"(\w+-[\w-]+)-(?:gcc|g\+\+|clang|clang\+\+)(?:-[\d.]+)?", Path(command.compiler[0]).name)
    given = arguments_in(without_side_effects(command.flags))
    return (
        *([f"--target={cross[1]}"] if cross else []),
        *words_of(each for each in given if not _NOT_FOR_TRAINING.fullmatch(each.words[0])),
        *("-g0", "-x", "c++" if language == "c" and "++" in Path(command.compiler[-1]).name else language),
    )


def _files_of(path: Path) -> list[tuple[Path, tuple[str, ...], Path | None]]:
    """Return each file that `path` names, with its flags and the folder that they are relative to."""
    if (path / DATABASE_FILE).is_file():
        path = path / DATABASE_FILE
    if path.is_dir():
        found = (file for file in path.rglob("*") if _is_source(file) and file.is_file())
        shown = [file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)]
        return [(file, (f"-I{path}", f"-I{path / 'include'}"), None) for file in sorted(shown)]
    if path.suffix.lower() == ".json":
        commands = [command for command in read_compile_commands(path) if _is_source(command.source)]
        return [(command.source, _database_flags(command), command.directory) for command in commands]
    return [(path, (), None)]


def user_sources(paths: Sequence[Path], target: str | None = None, flags: Sequence[str] = ()) -> list[SourceFile]:
    """Return the files of sources, folders and compilation databases. `build_user_corpus` sets split and target."""
    sources = []
    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"cannot read {path}: there is no such file or folder")
        if not (files := _files_of(path.resolve())):
            raise InputError(f"{path} has no C, C++, .ll or .bc file")
        root = Path(os.path.commonpath([file.parent for file, _, _ in files]))
        for file, own, directory in files:
            language = language_of(file, (*own, *flags))
            machine: Sequence[str] = ()  # IR has its own
            if target and language != "ir":
                machine = (
                    target_flags(target, "c++" in language) if target in CORPUS_TARGETS else [f"--target={target}"]
                )
            name = os.fsencode(file.relative_to(root)).decode(errors="replace")
            project = os.fsencode(root.name).decode(errors="replace")
            known = "cortex-m0" if machine and target == "cortex-m0" else ""  # its object looks like Thumb-2's
            sources.append(
                SourceFile(project, "training", file, name, known, (*own, *machine, *flags, "-w"), directory)
            )
    if len(sources) > MAX_FILES:
        raise LimitError(f"{len(sources)} files are past the limit of {MAX_FILES} for a corpus")
    return list(dict.fromkeys(sources))


def _held_out(names: Iterable[str]) -> set[str]:
    """Return a fifth of `names`, chosen by their hashes, so that an edit moves nothing to the other split."""
    ranked = sorted(set(names), key=lambda name: hashlib.sha256(name.encode()).digest())
    return set(ranked[: math.ceil(len(ranked) / _ONE_IN)]) if len(ranked) > 1 else set()


def _split(entries: Sequence[CorpusEntry]) -> list[CorpusEntry]:
    entries = [entry for entry in entries if entry.functions]
    if len({entry.name for entry in entries}) >= _ONE_IN:
        files = _held_out(entry.name for entry in entries)
        return [replace(entry, split="development") if entry.name in files else entry for entry in entries]
    held = _held_out(f"{entry.label}:{name}" for entry in entries for name in entry.functions)
    parts = []
    for entry in entries:
        for split, wanted in (("training", False), ("development", True)):
            functions = {n: digest for n, digest in entry.functions.items() if (f"{entry.label}:{n}" in held) == wanted}
            parts += [replace(entry, split=split, functions=functions)] if functions else []
    return parts


def _with_entries(corpus: Corpus, entries: Iterable[CorpusEntry]) -> Corpus:
    return Corpus(corpus.folder, replace(corpus.manifest, entries=tuple(entries)))


def _compiled_for(corpus: Corpus, entry: CorpusEntry, compiler: Compiler) -> str:
    baseline = corpus.unit(entry, compiler).baseline
    if baseline.architecture == Processor.RISCV:
        return f"riscv{8 * baseline.contents.word}"
    return _TARGET_NAMES.get(baseline.architecture, baseline.architecture.removeprefix("EM_").lower())


def warn_of_failures(failures: dict[str, str]) -> None:
    for label, cause in sorted(failures.items())[:_FAILURES_SHOWN]:
        warnings.warn(f"{label.removesuffix(' ()')} is left out: {cause}", stacklevel=1)
    if len(failures) > _FAILURES_SHOWN:
        warnings.warn(f"{len(failures) - _FAILURES_SHOWN} more files are left out", stacklevel=1)


def build_user_corpus(
    sources: Sequence[SourceFile], folder: Path, compiler: Compiler, pool: EnginePool
) -> tuple[Corpus, dict[str, str]]:
    """Build a corpus as `build_corpus` does, with a function in both training and development if there are two."""
    built, failures = build_corpus(sources, folder, compiler, pool)
    entries = [
        replace(entry, target=entry.target or _compiled_for(built, entry, compiler)) for entry in built.manifest.entries
    ]
    corpus = _with_entries(built, _split(entries))
    corpus.save()
    warn_of_failures(failures)
    return corpus, failures


def _content_key(sources: Sequence[SourceFile]) -> bytes:
    """Return a hash of the files, their flags, and the headers beside them or directly in a folder that -I names."""
    folders = {source.path.parent for source in sources}
    folders |= {(s.directory or Path()) / a.value for s in sources for a in arguments_in(s.flags) if a.name == "-I"}
    headers = sorted(file for folder in folders for file in folder.glob("*") if file.suffix.lower() in _HEADERS)
    digest = hashlib.sha256(ascii(sources).encode())
    for file in (*(source.path for source in sources), *headers):
        readable = os.path.isfile(file) and os.access(file, os.R_OK)  # the build reports the others
        digest.update(hashlib.sha256(read_bytes(file, MAX_INPUT_BYTES) if readable else b"").digest())
    return digest.digest()


def _checksum(folder: Path) -> bytes:
    files = sorted(file for file in folder.rglob("*") if file.is_file() and file.name != _CHECKSUM_FILE)
    return cache_key([(file.name, hashlib.sha256(file.read_bytes()).digest()) for file in files])


def _is_whole(folder: Path) -> bool:
    with suppress(FileNotFoundError):
        return (folder / _CHECKSUM_FILE).read_bytes() == _checksum(folder)
    return False


def _cached(
    sources: Sequence[SourceFile], build: Callable[..., object], compiler: Compiler, pool: EnginePool
) -> Corpus:
    key = cache_key(__version__, code_identity(), _content_key(sources), compiler.identity, pool.info.name)
    folder = cache_folder() / "corpora" / key.hex()
    with attempting(f"write {folder.parent}"):
        if not _is_whole(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if folder.is_dir() and not _is_whole(folder):
                    warn(f"the cache {folder} was damaged, and will be rebuilt")
                    shutil.rmtree(folder)
                if not folder.is_dir():  # otherwise another process built it while this one waited
                    print(f"passopt: compiling {len(sources)} file(s) into a corpus, once", file=sys.stderr)
                    build(sources, partial := folder.with_suffix(".partial"), compiler, pool)
                    (partial / _CHECKSUM_FILE).write_bytes(_checksum(partial))
                    partial.rename(folder)
    return Corpus.open(folder)


def built_in_corpus(compiler: Compiler, pool: EnginePool, target: str | None = None) -> Callable[[], Corpus]:
    """Check `target`, and return a function that opens the built-in corpus, building it if the cache lacks it."""
    sources = _built_in_sources(target)
    return lambda: _cached(sources, build_corpus, compiler, pool)


def built_folder(path: Path) -> Path | None:
    """Return the folder of the built corpus that `path` names, or None if it names none."""
    if path.name == MANIFEST_FILE:
        return path.parent
    return path if os.path.isfile(path / MANIFEST_FILE) else None


def open_corpora(
    paths: Sequence[Path], compiler: Compiler, pool: EnginePool, target: str | None = None
) -> list[Corpus]:
    """Open each built corpus of `paths`, and build one for all the rest. With no paths, open the built-in one."""
    if not paths:
        return [built_in_corpus(compiler, pool, target)()]
    corpora = [Corpus.open(folder) for folder in dict.fromkeys(map(built_folder, paths)) if folder]
    if own := [path for path in paths if not built_folder(path)]:
        corpora.append(_cached(user_sources(own, target), build_user_corpus, compiler, pool))
    if target:
        name = target_name(target)
        corpora = [_with_entries(c, (e for e in c.manifest.entries if e.target == name)) for c in corpora]
    corpora = [corpus for corpus in corpora if corpus.manifest.entries]
    if not corpora:
        raise InputError(f"the corpus has no code for {target or 'any target'}")
    for corpus in corpora:  # a newer LLVM's bitcode, or a copy without its blobs, shows now
        corpus.unit(corpus.manifest.entries[0], compiler)
    return corpora
