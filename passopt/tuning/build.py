"""How a workload's program is made from its objects. This file has the way for a list of sources."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Protocol

from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import Unit, front_end_bitcode, language_of
from passopt.engines.pool import EnginePool
from passopt.launcher.calls import speed_plan_path
from passopt.objectives.speed import SpeedObjective
from passopt.search.options import SearchOptions
from passopt.tuning.program import STRIPPING, LinkedProgram, Part, check_workload, compile_flags, linked, plain_part
from passopt.tuning.workload import Workload


class Build(Protocol):
    """Makes programs from parts. Its three sequences go by the same index."""

    sources: Sequence[Path]  # as the report names them
    plan_paths: Sequence[Path]  # where `passopt cc` looks for each one's plan
    parts: Sequence[Part]  # as the compiler builds them

    def objective(self, index: int, options: SearchOptions) -> SpeedObjective:
        """Return what builds a part from plans. Raises PassoptError, with the reason, if none may be changed."""

    def linked(self, parts: Sequence[Part], more: Sequence[str] = ()) -> AbstractContextManager[LinkedProgram]:
        """Link `parts`, with the flags `more`, into a program that lasts as long as the block."""

    def other_builds(self, index: int) -> set[str]:
        """Return the fingerprints that a part's source has where the same build compiles it for other programs."""

    def deliverable(self, program: LinkedProgram) -> bytes:
        """Return the file that the user gets for `program`, or nothing if the user's own build is to make it."""


class SourceBuild:
    """Compiles each source of a workload with the same flags, and links them all. Raises CompileFailure."""

    def __init__(self, workload: Workload, compiler: Compiler, pool: EnginePool) -> None:
        check_workload(workload)
        self._workload, self._compiler, self._pool = workload, compiler, pool
        self.sources: Sequence[Path] = workload.sources
        self.plan_paths: Sequence[Path] = [Path(speed_plan_path(source)) for source in workload.sources]
        self.parts: Sequence[Part] = list(pool.threads.map(partial(plain_part, workload, compiler), workload.sources))

    def objective(self, index: int, options: SearchOptions) -> SpeedObjective:
        source, folder, flags = self.sources[index], self._workload.folder, compile_flags(self._workload)
        bitcode = front_end_bitcode(self._compiler, flags, source, language_of(source, flags), folder)
        unit = Unit(str(source), self._compiler, flags, bitcode, self.parts[index].object, folder)
        return SpeedObjective(unit, self._pool, options)

    def linked(self, parts: Sequence[Part], more: Sequence[str] = ()) -> AbstractContextManager[LinkedProgram]:
        return linked(self._workload, self._compiler, parts, more)

    def other_builds(self, index: int) -> set[str]:
        return set()

    def deliverable(self, program: LinkedProgram) -> bytes:
        """Link `program` again with any stripping flags, which the profiled build had to leave out."""
        stripping = [flag for flag in self._workload.flags + self._workload.link_flags if flag in STRIPPING]
        with self.linked(program.parts, stripping) as final:
            return final.executable.read_bytes()
