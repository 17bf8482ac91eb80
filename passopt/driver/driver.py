"""From a user's options to a result: the policy is loaded once, and files share the compile workers."""

import os
import re
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from passopt.compiler.command import with_response_files
from passopt.compiler.flags import level_of
from passopt.compiler.toolchain import ENGINES, Toolchain, find_toolchain
from passopt.compiler.unit import Unit, load_unit
from passopt.driver.result import Result
from passopt.driver.shared_server import SharedServer
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError
from passopt.objectives.prediction import predict
from passopt.objects.object_file import DEFAULT_FRAME_GROWTH
from passopt.plans.exclusions import FunctionPatterns
from passopt.plans.plan import Plan, SpeedPlan
from passopt.policy.actions import default_actions
from passopt.policy.network import shipped_policy
from passopt.policy.proposers import Proposer, RandomProposer
from passopt.portfolio.proposers import load_proposer
from passopt.search.budget import EFFORTS, MAX_BUDGET
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome
from passopt.search.replay import replay
from passopt.search.size_search import search

MAX_JOBS = 1024
OBJECTIVES = ("size", "speed")
# Their objects name a file in the scratch folder where the compiler writes, so each run would give other bytes.
_NAMES_ITS_OUTPUT = re.compile(
    r"--?coverage|-fprofile-arcs|-ftest-coverage|-gsplit-dwarf(=.*)?|-[fg]record-(gcc-switches|command-line)"
)
_RANGES = {"budget": (1, MAX_BUDGET), "seed": (0, 2**64 - 1), "jobs": (1, MAX_JOBS), "frame_growth": (0, 2**32)}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each is the `passopt infer` flag of the same name."""

    effort: str = "default"
    budget: int | None = None  # tries for each function, in place of the effort's
    policy: str | os.PathLike[str] | None = None  # a folder, or "random"
    seed: int = 0
    engine: str = "auto"
    cc: str | None = None
    jobs: int | None = None
    frame_growth: int = DEFAULT_FRAME_GROWTH
    exclude: Sequence[str] = ()
    no_secrets: bool = False
    unchecked_passes: bool = False
    objective: str = "size"

    def __post_init__(self) -> None:
        for name, choices in (("effort", tuple(EFFORTS)), ("engine", ENGINES), ("objective", OBJECTIVES)):
            if getattr(self, name) not in choices:
                raise InputError(f"unknown {name} {getattr(self, name)!r}: choose from {', '.join(choices)}")
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value <= most):
                raise InputError(f"{name.replace('_', ' ')} must be a whole number from {least} to {most}")
        if not isinstance(self.no_secrets, bool):
            raise InputError("no_secrets must be True or False")
        if isinstance(self.exclude, str):
            raise InputError("exclude takes a list of patterns, not one string")


class Optimiser:
    """Safe to call from many threads."""

    def __init__(self, options: Options, server: SharedServer | None = None) -> None:
        self.options, self._server = options, server
        self._pools: dict[str, EnginePool] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._matched: dict[str, bool] = {}  # whether each exclusion has matched in any unit so far

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._lock:
            self._closed = True
        for pool in self._pools.values():
            pool.close()
        for pattern, matched in self._matched.items():
            if not (matched or failure):
                warnings.warn(f"the exclusion {pattern[:200]!r} matches no function", stacklevel=2)

    @cached_property
    def proposer(self) -> Proposer:
        folder, objective = self.options.policy, self.options.objective
        if folder == "random":
            return RandomProposer(default_actions(objective))
        return load_proposer(Path(folder or shipped_policy(objective)), self.options.unchecked_passes, objective)

    def toolchain(self, plan: Plan | None = None) -> Toolchain:
        """Left to choose, a replay takes the engine that made the plan, since the same bytes need it."""
        embedded = self.options.engine == "auto" and not self.options.cc and plan and plan.engine == "llvmlite"
        return find_toolchain(self.options.cc, "llvmlite" if embedded else self.options.engine)

    def pool(self, library: str) -> EnginePool:
        with self._lock:
            if self._closed:
                raise KeyboardInterrupt
            if library not in self._pools:
                self._pools[library] = EnginePool(library, self.options.jobs)
            return self._pools[library]

    def _note_matches(self, unit: Unit, pool: EnginePool) -> None:
        names = {function.name for function in pool.survey(unit.bitcode)} | unit.baseline.defined.keys()
        matched = {pattern: any(map(FunctionPatterns([pattern]), names)) for pattern in self.options.exclude}
        with self._lock:
            self._matched = {pattern: found or self._matched.get(pattern, False) for pattern, found in matched.items()}

    def _searching(self, progress: Callable[[int, int], None] | None) -> SearchOptions:
        options = self.options
        return SearchOptions(
            budget=options.budget or EFFORTS[options.effort],
            seed=options.seed,
            frame_growth=options.frame_growth,
            excluded=FunctionPatterns(options.exclude) if options.exclude else None,
            no_secrets=options.no_secrets,
            progress=progress,
        )

    def search(self, unit: Unit, toolchain: Toolchain, progress: Callable[[int, int], None] | None = None) -> Outcome:
        find = predict if self.options.objective == "speed" else search
        return find(unit, self.pool(toolchain.library), self.proposer, self._searching(progress))

    def optimise(
        self,
        source: Path | bytes,
        flags: Sequence[str],
        *,
        plan: Plan | None = None,
        language: str | None = None,
        directory: Path | None = None,
        toolchain: Toolchain | None = None,
        progress: Callable[[int, int], None] | None = None,
        side_files: bool = True,
    ) -> Result:
        """Search, or with `plan` replay it."""
        flags = with_response_files(flags, directory or "")
        if flag := next(filter(_NAMES_ITS_OUTPUT.fullmatch, flags), None):
            raise InputError(f"{flag} ties the object to the path where the compiler writes it: run the compiler")
        started, options, searching = time.monotonic(), self.options, self._searching(progress)
        chooser = plan or self.proposer  # a bad policy is noticed before anything is compiled
        toolchain = toolchain or self.toolchain(plan)
        pool = self.pool(toolchain.library)
        objective = "speed" if isinstance(plan, SpeedPlan) else options.objective
        if objective == "speed" and not level_of(flags):
            flags = (*flags, "-O3")
        unit = load_unit(source, flags, toolchain.compiler, pool, language, directory, side_files)
        if options.exclude:
            with suppress(CompileFailure):  # the search meets it too, and keeps the baseline
                self._note_matches(unit, pool)
        if not isinstance(chooser, Plan):
            if objective == "size" and self._server and (served := self._server.search(unit, pool, searching)):
                return replace(Result.of(served, time.monotonic() - started), server=self._server.address)
            return Result.of(self.search(unit, toolchain, progress), time.monotonic() - started)
        if chooser.objective != objective:
            raise InputError(f"the plan is for {chooser.objective[:40]!r}, not for {objective}")
        outcome = replay(unit, pool, chooser, searching, options.unchecked_passes)
        if outcome.stale:
            warnings.warn(f"the plan is stale: it was not made for {unit.name} as it is now", stacklevel=2)
        return Result.of(outcome, time.monotonic() - started)
