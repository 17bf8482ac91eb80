"""From a project's source files to pieces: some to train on, some held back, and perhaps some for a test."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from passopt.adaptation.clock import Clock
from passopt.adaptation.pieces import ProjectFile, deal
from passopt.cache import cache_key
from passopt.compiler.flags import reason_to_decline
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import Unit, load_unit
from passopt.corpus.projects import SourceFile
from passopt.corpus.sources import warn_of_failures
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError
from passopt.plans.admission import reason_not_to_try
from passopt.plans.staging import Staging

HELD_BACK_SHARE = 0.3  # of the code that is not kept for a test
_BYTES_FOR_EACH_SECOND = 700  # of code that one core can learn from; a larger project is sampled
_COMPILING_SHARE = 0.08  # of the time. Cutting the files takes about as long again
_FEWEST_FUNCTIONS = 20  # files are compiled until there are so many, whatever the time


@dataclass(frozen=True)
class Sides:
    training: list[Unit]
    held_back: list[Unit]  # decides whether the new policy is kept
    test: list[Unit]  # decides nothing


def project_sides(
    sources: Sequence[SourceFile],
    compiler: Compiler,
    pool: EnginePool,
    threads: Executor,
    clock: Clock,
    test_share: float,
    seed: int,
) -> Sides:
    """A file that does not compile is left out, with a warning."""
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
            if reason := reason_not_to_try(Staging(unit, pool)):
                raise InputError(reason)
            file = ProjectFile.of(unit)
        except (InputError, CompileFailure) as error:
            failures[source.name] = str(error)
            return None
        functions.update(file.digests.values())
        return source.name, file

    def cut(named: tuple[str, ProjectFile], names: set[str]) -> Unit | None:
        try:
            return named[1].piece(names) if names else None
        except CompileFailure as error:
            failures[named[0]] = f"it cannot be cut into pieces: {error}"
            return None

    files = list(filter(None, threads.map(compiled, sorted(sources, key=lambda s: cache_key(seed, s.name)))))
    rest = 1 - test_share
    shares = [rest * (1 - HELD_BACK_SHARE), rest * HELD_BACK_SHARE, *([test_share] if test_share else [])]
    dealt = deal([file for _, file in files], shares, _BYTES_FOR_EACH_SECOND * clock.core_seconds / rest, seed)
    training, held_back, *test = sides = [list(filter(None, threads.map(cut, files, side))) for side in dealt]
    if not all(sides):
        cause = f": {min(failures)}: {failures[min(failures)]}" if failures else ""
        raise InputError(f"adapting needs {len(shares)} different functions or more that compile{cause}")
    warn_of_failures(failures)
    return Sides(training, held_back, test[0] if test else [])
