"""Dealing a project's functions to a training, a held-back and a test split.

Each file is cut into one shard for each split: a module that defines that split's functions and declares the others,
with a baseline of its own. So no measurement on one split, of a function or of an object, includes another's code.
"""

import re
import resource
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property

from passopt.cache import cache_key
from passopt.compiler.flags import reason_to_decline
from passopt.compiler.invocation import run_compiler
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import Unit, front_end_bitcode, load_unit
from passopt.corpus.projects import SourceFile
from passopt.corpus.sources import warn_of_failures
from passopt.engines.pool import EnginePool
from passopt.engines.survey import DEFINITION, NAME, symbol_name
from passopt.errors import CompileFailure, InputError
from passopt.objectives.size import SizeObjective
from passopt.objects.object_file import read_object
from passopt.plans.admission import reason_not_to_try
from passopt.plans.call_graph import CallGraph

_LINKAGE = re.compile(rb"^(?:private|internal|(?:linkonce|weak)(?:_odr)?) (?:dso_local )?")
_DECLARED_PART = re.compile(rb".* #\d+|.*\)")
_ALIAS = re.compile(rb"^(@\S+) = [^\n]*\b(?:alias|ifunc) [^\n]*ptr " + NAME + rb"$", re.MULTILINE)
_LABEL_ADDRESS = re.compile(rb"blockaddress\(" + NAME + rb", [^)]*\)")
HELD_BACK_SHARE = 0.3  # of the code that is not kept for a test
_BYTES_FOR_EACH_SECOND = 700  # of code that one core can learn from; a larger project is sampled
_COMPILING_SHARE = 0.08  # of the time. Cutting the files takes about as long again
_FEWEST_FUNCTIONS = 20  # files are compiled until there are so many, whatever the time


class Clock:
    """Measures a run's time. With `cpu_time` that is the CPU time of all processes, which load does not inflate."""

    def __init__(self, seconds: float, pool: EnginePool, cpu_time: bool = False) -> None:
        self._allowed, self._pool, self._cpu_time = seconds, pool, cpu_time
        self._started = self._now()
        self.core_seconds = seconds if cpu_time else seconds * pool.jobs

    def _now(self) -> float:
        if not self._cpu_time:
            return time.monotonic()
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)  # a retired worker counts twice, so time runs out early
        return time.process_time() + ended.ru_utime + ended.ru_stime + self._pool.cpu_seconds[0]

    @property
    def seconds(self) -> float:
        return self._now() - self._started

    @property
    def share(self) -> float:
        return self.seconds / self._allowed


@dataclass(frozen=True)
class ProjectFile:
    """A compiled source file, from which shards can be cut."""

    unit: Unit
    text: bytes  # its IR
    _graph: CallGraph

    @classmethod
    def of(cls, unit: Unit, pool: EnginePool) -> "ProjectFile":
        flags = (*unit.quiet_flags, "-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes")
        text = run_compiler(unit.compiler, flags, unit.bitcode, "ir", unit.directory)[0]
        return cls(unit, text, CallGraph(pool.survey(unit.bitcode)))

    @cached_property
    def digests(self) -> dict[str, bytes]:
        """The digest of each function in the baseline. One that was inlined away goes wherever its callers do."""
        return {name: f.digest for name, f in self._graph.functions.items() if name in self.unit.baseline.functions}

    def _needed_from_outside(self, names: Collection[str]) -> Iterator[str]:
        graph = self._graph
        pending, seen = [name for name in self.digests if name not in names], set[str]()
        while pending:
            fresh = (graph.functions[pending.pop()].calls.keys() & graph.functions.keys()) - seen
            seen |= fresh
            pending += fresh - self.digests.keys()
        return (name for name in names if name in seen or graph.functions[name].address_taken)

    def shard(self, names: Collection[str]) -> Unit:
        """Return this file with `names` as its only functions."""
        others, exported = self.digests.keys() - names, set(self._needed_from_outside(names))

        def definition(found: re.Match[bytes]) -> bytes:
            prefix, spelling, signature, _ = found.groups()
            if (name := symbol_name(spelling)) in others and (declared := _DECLARED_PART.match(signature)):
                return b"declare " + _LINKAGE.sub(b"dso_local ", prefix) + b"@" + spelling + declared[0]
            if name in exported:
                return re.sub(
                    rb"^define linkonce", b"define weak", re.sub(rb"^define internal", b"define dso_local", found[0])
                )
            return found[0]

        def unless_declared(found: re.Match[bytes], otherwise: bytes) -> bytes:
            return otherwise if symbol_name(found.groups()[-1]) in others else found[0]

        text = DEFINITION.sub(definition, self.text)
        text = _ALIAS.sub(lambda found: unless_declared(found, found[1] + b" = external global i8"), text)
        text = _LABEL_ADDRESS.sub(lambda found: unless_declared(found, b"null"), text)
        compilation = (self.unit.compiler, self.unit.quiet_flags, text, "ir", self.unit.directory)
        baseline = read_object(*run_compiler(*compilation))
        return replace(self.unit, bitcode=front_end_bitcode(*compilation), baseline=baseline)


def deal(files: Sequence[ProjectFile], shares: Sequence[float], most_bytes: float, seed: int) -> list[list[set[str]]]:
    """Return the functions of each split in each file. Splits get about their `shares` of `most_bytes` of code.

    Functions with one body are dealt as one, and so are the copies of an inline function.
    """
    shared: dict[str, bytes] = {}
    members: dict[bytes, list[tuple[int, str]]] = {}
    sizes: Counter[bytes] = Counter()
    for index, file in enumerate(files):
        for name, digest in file.digests.items():
            if file.unit.baseline.defined[name].binding == "weak":
                digest = shared.setdefault(name, digest)
            members.setdefault(digest, []).append((index, name))
            sizes[digest] += file.unit.baseline.functions[name] + 1
    splits: list[list[set[str]]] = [[set() for _ in files] for _ in shares]
    dealt = [0] * len(shares)
    for digest in sorted(members, key=lambda digest: cache_key(seed, digest)):
        if sum(dealt) >= most_bytes and all(dealt):
            break
        split = min(range(len(shares)), key=lambda at: dealt[at] / shares[at])
        dealt[split] += sizes[digest]
        for index, name in members[digest]:
            splits[split][index].add(name)
    return splits


@dataclass(frozen=True)
class Splits:
    """A project's shards, by what they are used for."""

    training: list[Unit]
    held_back: list[Unit]  # decides whether the new policy is kept
    test: list[Unit]  # decides nothing


def project_splits(
    sources: Sequence[SourceFile],
    compiler: Compiler,
    pool: EnginePool,
    threads: Executor,
    clock: Clock,
    test_share: float,
    seed: int,
) -> Splits:
    """Compile `sources` and cut them into shards. A file that does not compile is left out, with a warning."""
    failures: dict[str, str] = {}
    functions = set[bytes]()

    def compiled(source: SourceFile) -> tuple[str, ProjectFile] | None:
        if clock.share > _COMPILING_SHARE and len(functions) >= _FEWEST_FUNCTIONS:
            return None
        try:
            if reason := reason_to_decline(source.flags):
                raise InputError(reason)
            unit = load_unit(source.path, source.flags, compiler, pool, directory=source.directory)
            if not unit.baseline.functions:
                return None
            if reason := reason_not_to_try(SizeObjective(unit, pool)):
                raise InputError(reason)
            file = ProjectFile.of(unit, pool)
        except (InputError, CompileFailure) as error:
            failures[source.name] = str(error)
            return None
        functions.update(file.digests.values())
        return source.name, file

    def cut(named: tuple[str, ProjectFile], names: set[str]) -> Unit | None:
        try:
            return named[1].shard(names) if names else None
        except CompileFailure as error:
            failures[named[0]] = f"it cannot be cut into shards: {error}"
            return None

    files = list(filter(None, threads.map(compiled, sorted(sources, key=lambda s: cache_key(seed, s.name)))))
    rest = 1 - test_share
    shares = [rest * (1 - HELD_BACK_SHARE), rest * HELD_BACK_SHARE, *([test_share] if test_share else [])]
    dealt = deal([file for _, file in files], shares, _BYTES_FOR_EACH_SECOND * clock.core_seconds / rest, seed)
    training, held_back, *test = splits = [list(filter(None, threads.map(cut, files, split))) for split in dealt]
    if not all(splits):
        cause = f": {min(failures)}: {failures[min(failures)]}" if failures else ""
        raise InputError(f"adapting needs {len(shares)} different functions or more that compile{cause}")
    warn_of_failures(failures)
    return Splits(training, held_back, test[0] if test else [])
