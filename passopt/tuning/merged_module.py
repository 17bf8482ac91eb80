"""The merged module of a link with LTO, as one part of a program. A candidate takes the place of LTO's own object."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path

from passopt.compiler.command import words_of
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError, PassoptError
from passopt.launcher.calls import NOT_LLD, Call, Declined, find_link_plan, link_plan_name
from passopt.launcher.links.link import study
from passopt.launcher.links.lld import lld_for
from passopt.launcher.links.modules import find_inputs
from passopt.launcher.links.unit import make_unit
from passopt.objectives.speed import SpeedObjective
from passopt.search.options import SearchOptions
from passopt.tuning.commands import LinkCall
from passopt.tuning.relinking import Relink, for_linker


def _plan_path(call: LinkCall) -> Path:
    """Return where the link will find its plan: in this folder if it runs under it, so that a clean keeps the plan."""
    top = Path.cwd() if call.folder.is_relative_to(Path.cwd()) else call.folder
    nearest = Path(find_link_plan(call.name, str(call.folder)))
    return nearest if nearest.is_relative_to(top) else top / link_plan_name(call.name)


class MergedModule:
    """Runs the link's own LTO once, to learn its module. Raises InputError if passopt cannot work on the link."""

    def __init__(self, link: Relink, pool: EnginePool, scratch: Path) -> None:
        own, self._pool, scratch = link.call, pool, Path(tempfile.mkdtemp(dir=scratch))
        self.plan_path, compiler = _plan_path(own), own.line.compiler
        self.name = Path(os.path.relpath(own.output))
        words = [*compiler, *link.words({}), "-o", own.output.name]
        call = Call(compiler, list(words_of(own.line.options)), words, "", own.output.name)
        call.link_plan = str(self.plan_path)
        try:
            with chdir(own.folder):  # lld's command has relative paths
                lld = replace(lld_for(call), directory=own.folder)
                if not pool.info.llvm_version.startswith(f"{lld.major}."):
                    raise PassoptError(f"lld {lld.major} is not of the compiler's LLVM")
                self._link = study(lld, find_inputs(lld, scratch), lld.compiler(call), pool, scratch)
                self.unit, self._excluded = make_unit(self._link, pool, scratch, tuned=True)
        except (PassoptError, Declined) as error:
            advice = ": link with -fuse-ld=lld" * (str(error) == NOT_LLD)
            raise InputError(f"cannot tune {self.name}, which is built with -flto: {error}{advice}") from error

    def objective(self, options: SearchOptions) -> SpeedObjective:
        excluded = self._excluded.__contains__ if self._excluded or self.unit.fixed else None
        return SpeedObjective(self.unit, self._pool, replace(options, excluded=excluded))

    @contextmanager
    def holding(self, content: bytes, judged: bool) -> Iterator[tuple[list[str], list[str]]]:
        """Give the words that go first and last in a link that is to take `content`. Raises CompileFailure.

        An object that is `judged` must link as `passopt cc` will ask of it.
        """
        judge = self._link.judge
        if judged and isinstance(verdict := judge.verdict(content), str):
            raise CompileFailure("refused", f"the module did not link alike: {verdict}")
        judge.relinker.hold([content])
        yield for_linker(*judge.relinker.inputs), for_linker(*judge.relinker.options)
        if not judge.relinker.is_intact:
            raise CompileFailure("error", "lld did not take passopt's object in the place of its own")
