"""The one path from a unit to its outcome, for `infer`, the Python API, `cc` and the sequence service.

A plan is replayed. Without one, the driver asks the shared server, then the cache, and then has the objective search.
"""

import os
import re
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from msgspec import json, msgpack

from passopt.cache import Cache, cache_key, code_identity
from passopt.compiler.command import arguments_in, last_of, with_response_files
from passopt.compiler.flags import level_of, without_side_files
from passopt.compiler.side_files import SideFiles
from passopt.compiler.toolchain import ENGINES, Toolchain, find_toolchain
from passopt.compiler.unit import Unit, front_end_bitcode, language_of, load_unit
from passopt.driver.policies import agent_proposer, named_proposer, policy_files
from passopt.driver.result import Result
from passopt.driver.shared_server import SharedServer, symbols_of
from passopt.engines.pool import EnginePool, available_cores
from passopt.errors import CompileFailure, InputError, PassoptError
from passopt.objectives.objective import OBJECTIVES, objective_named
from passopt.objects.object_file import DEFAULT_FRAME_GROWTH, read_object
from passopt.plans.admission import same_code
from passopt.plans.exclusions import FunctionPatterns
from passopt.plans.plan import Plan, parse_plan
from passopt.script.writer import ScriptWriter, check_tools
from passopt.search.budget import EFFORTS, MAX_BUDGET
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome
from passopt.storage import stamp

if TYPE_CHECKING:
    from passopt.policy.agent import Agent
    from passopt.policy.proposers import Proposer

MAX_JOBS = 1024
# Their objects name a file in the scratch folder where the compiler writes, so each run would give other bytes.
_NAME_THEIR_OUTPUT = """--coverage -coverage -fprofile-arcs -ftest-coverage -gsplit-dwarf -gsplit-dwarf=
    -frecord-gcc-switches -grecord-gcc-switches -frecord-command-line -grecord-command-line""".split()
_SCRATCH_FOLDER = re.compile(r"/passopt-\w{8}/")
_RANGES = {"budget": (1, MAX_BUDGET), "seed": (0, 2**64 - 1), "jobs": (1, MAX_JOBS), "frame_growth": (0, 2**32)}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of a search or a replay. Each means what the `passopt infer` flag of the same name does."""

    effort: str = "default"
    budget: int | None = None  # tries for each function, in place of the effort's
    policy: "str | os.PathLike[str] | Agent | None" = None  # a folder, "shipped", "random", "fixed" or an agent
    seed: int = 0
    engine: str = "auto"
    cc: str | None = None
    jobs: int | None = None
    frame_growth: int = DEFAULT_FRAME_GROWTH
    exclude: Sequence[str] = ()
    no_secrets: bool = False
    keep_speed: bool | None = None  # None keeps it at -Os only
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
        if not (isinstance(self.policy, str | os.PathLike | None) or hasattr(self.policy, "score_actions")):
            raise InputError(f"a {type(self.policy).__name__} as the policy needs the method score_actions")
        if not isinstance(self.no_secrets, bool):
            raise InputError("no_secrets must be True or False")
        if not isinstance(self.keep_speed, bool | None):
            raise InputError("keep_speed must be True, False or None")
        if isinstance(self.exclude, str):
            raise InputError("exclude takes a list of patterns, not one string")


@dataclass(frozen=True)
class Request:
    """What is wanted for one unit: a search for the objective, or with `plan` a replay."""

    objective: str
    options: SearchOptions
    plan: Plan | None = None
    forced: bool = False  # for bisect: take the plan's object with no checks, whatever it costs


class Driver:
    """Owns the engine pools, the proposer, the shared server and the cache. It is safe to call from many threads.

    Without `cache` it stores nothing. With an agent, or `proposer` in the policy's place, it stores only tries.
    """

    def __init__(
        self,
        options: Options,
        cache: Cache | None = None,
        server: SharedServer | None = None,
        proposer: "Proposer | None" = None,
    ) -> None:
        self.options, self._cache, self._server, self._given_proposer = options, cache, server, proposer
        self._policy_name: str | os.PathLike[str] | None = None
        if isinstance(options.policy, str | os.PathLike | None):
            self._policy_name = options.policy
        else:  # an agent has nothing to key its results by, and may learn between two calls
            self._given_proposer = agent_proposer(options.policy, options.objective)
        searching = SearchOptions(
            budget=options.budget or EFFORTS[options.effort],
            seed=options.seed,
            frame_growth=options.frame_growth,
            excluded=FunctionPatterns(options.exclude) if options.exclude else None,
            no_secrets=options.no_secrets,
            keep_speed=options.keep_speed,
        )
        self.request = Request(options.objective, searching)  # the search that `options` describe
        self._pools: dict[str, EnginePool] = {}
        self._lock = threading.Lock()
        self._closed = False
        self.shared_patterns: Collection[str] = ()  # exclusions that may be meant for other files, so need not match
        self._matched: dict[str, bool] = {}  # whether each exclusion has matched in any source so far

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._lock:
            self._closed = True
        for pool in self._pools.values():
            pool.close()
        for pattern, matched in self._matched.items():
            if not (matched or failure or pattern in self.shared_patterns):
                warnings.warn(f"the exclusion {pattern[:200]!r} matches no function", stacklevel=2)

    @property
    def files_at_once(self) -> int:
        """How many of a project's files keep the workers busy, since one file's search has serial stretches."""
        return self.options.jobs or available_cores()

    @cached_property
    def proposer(self) -> "Proposer":
        """The proposer for the options' policy. It is loaded once, and a replay never asks for it."""
        if self._given_proposer:
            return self._given_proposer
        with suppress(InputError, OSError):  # read first, so a policy that is being replaced cannot get old results
            self._policy_key  # noqa: B018
        return named_proposer(self._policy_name, self.options.unchecked_passes, self.options.objective)

    def toolchain(self, plan: Plan | None = None) -> Toolchain:
        """Return the toolchain that the options name. If they name none, a replay gets the engine of its plan."""
        embedded = self.options.engine == "auto" and not self.options.cc and plan and plan.engine == "llvmlite"
        return find_toolchain(self.options.cc, "llvmlite" if embedded else self.options.engine)

    def pool(self, library: str) -> EnginePool:
        """Return the workers for an LLVM library. All units share them, and their tries go to the cache."""
        with self._lock:
            if self._closed:
                raise KeyboardInterrupt
            if library not in self._pools:
                self._pools[library] = EnginePool(library, self.options.jobs, cache=self._cache)
            return self._pools[library]

    def optimise_source(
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
        output: Path | None = None,
        excluded: bool = False,
        script: Path | None = None,
    ) -> Result:
        """Compile `source` to a unit, optimise that unless it is `excluded`, and return the result as users see it.

        If the caller is to write the object to `output`, the result has the files that describe it too.
        Among them, under the path `script`, is a shell script that builds it.
        """
        given = with_response_files(flags, directory or "")
        flags = without_side_files(given) if output else given
        if flag := last_of(arguments_in(flags), *_NAME_THEIR_OUTPUT).words:
            raise InputError(f"{flag[0]} ties the object to the path where the compiler writes it: run the compiler")
        started, objective = time.monotonic(), self.options.objective
        if not plan:
            self.proposer  # noqa: B018 (a bad policy is noticed before anything is compiled)
        elif objective == Options.objective and plan.objective in OBJECTIVES and plan.version > 1:
            objective = plan.objective  # the user has asked for no other, and version 1 had only the default
        toolchain = toolchain or self.toolchain(plan)
        if script:
            check_tools(toolchain.compiler, toolchain.engine)
        pool = self.pool(toolchain.library)
        flags = flags if level_of(flags) else (*flags, objective_named(objective).level)
        unit = plain = load_unit(source, flags, toolchain.compiler, pool, language, directory, side_files)
        described = SideFiles()
        if output and isinstance(source, Path):
            language = language or language_of(source, flags, unit.compiler.name)
            asking = (*unit.flags, *(flag for flag in given if flag not in flags))
            if described := SideFiles.of(unit.compiler, asking, str(source), language, str(output), directory):
                marked = (*unit.flags, *described.front_end_flags)
                bitcode = front_end_bitcode(unit.compiler, marked, source, language, directory, unit.expansion)
                unit = replace(unit, bitcode=bitcode)
        if self.options.exclude:
            self._note_matches(unit, pool)
        request = Request(objective, replace(self.request.options, progress=progress), plan)
        kept = Outcome(unit.baseline, unit.baseline, Plan(objective=objective), pool.info.name, "the file is excluded")
        outcome, server = (kept, None) if excluded else self.optimise(unit, pool, request)
        if outcome.stale:
            warnings.warn(f"the plan is stale: it was not made for {unit.name} as it is now", stacklevel=2)
        result = Result.of(outcome, time.monotonic() - started, server)
        if script and isinstance(source, Path):
            writer = ScriptWriter(
                objective_named(objective)(plain, pool, request.options), outcome.plan, outcome.result
            )
            text = writer.for_file(source, language or language_of(source, flags, unit.compiler.name), script)
            result = replace(result, side_files={script: text})
        if not described:
            return result
        content, files = described.of_compiler(unit.compiler, unit.quiet_flags, str(source), str(language), directory)
        if not outcome.fallback:
            content, ours = self.described(unit, pool, request, outcome, described)
            files |= ours
        placed = {Path(directory or "", path): text for path, text in files.items()}
        return replace(result, object_code=content, side_files={**result.side_files, **placed})

    def described(
        self, unit: Unit, pool: EnginePool, request: Request, outcome: Outcome, wanted: SideFiles
    ) -> tuple[bytes, dict[str, bytes]]:
        """Build an outcome's code again, and return the object with its side files. Raises PassoptError."""
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            unit = unit.with_back_end_flags(wanted.back_end_flags(Path(scratch)))
            objective = objective_named(request.objective)(unit, pool, request.options)
            if not same_code(built := objective.build(outcome.plan), outcome.result):
                raise PassoptError(f"{wanted.flags[0]} changes the code")
            files = wanted.collected(Path(scratch), unit.name)
            if wanted.assembly:
                files[wanted.assembly] = objective.assembly(outcome.plan)
            return built.content, files

    def optimise(self, unit: Unit, pool: EnginePool, request: Request) -> tuple[Outcome, str | None]:
        """Return the outcome for `unit`, and the address of the shared server if that made its plan."""
        plan = request.plan
        options = replace(request.options, keep_speed=False) if plan else request.options  # a plan has made its choice
        objective = objective_named(request.objective)(unit, pool, options)
        if plan and request.forced:
            return Outcome(unit.baseline, objective.build(plan), plan, pool.info.name), None
        if plan:
            return objective.replay(plan, self.options.unchecked_passes), None
        if self._server and self.options.policy:
            self._server.give_up(f"the server at {self._server.address} has its own policy")
        # The server's outcomes are not stored here, since its policy may change.
        if self._server and (served := self._server.search(objective)):
            return served, self._server.address
        return self._recall_or_search(unit, pool, request), None

    def search(self, unit: Unit, pool: EnginePool, request: Request) -> tuple[Outcome, bool]:
        """Search, whatever the cache holds. Return the outcome, and whether another search would give the same."""
        outcome = objective_named(request.objective)(unit, pool, request.options).search(self.proposer)
        return outcome, not (outcome.timeouts or pool.disturbed or pool.closed)

    def _recall_or_search(self, unit: Unit, pool: EnginePool, request: Request) -> Outcome:
        cache, key = None if self._given_proposer else self._cache, b""
        with suppress(PassoptError, OSError, UnicodeError):  # a unit that has no key is searched all the same
            key = self._key(unit, pool, request) if cache else b""
        if not (cache and key):
            return self.search(unit, pool, request)[0]
        if stored := cache.get(key):
            content, frames, plan, fallback, tries, unable = msgpack.decode(stored)
            plan = parse_plan(json.decode(plan), "the cached plan")
            built = read_object(content, frames)
            return Outcome(unit.baseline, built, plan, pool.info.name, fallback, tries, unable=unable)
        outcome, repeatable = self.search(unit, pool, request)
        if repeatable:
            built, plan = outcome.result, outcome.plan.to_json()
            stored = msgpack.encode(
                (built.content, built.frames, plan, outcome.fallback, outcome.tries, outcome.unable)
            )
            cache.put(key, stored)
        return outcome

    @cached_property
    def _policy_key(self) -> bytes:
        """The digest of the policy's files. They are read once, as the proposer is."""
        return cache_key(policy_files(self._policy_name))

    def _key(self, unit: Unit, pool: EnginePool, request: Request) -> bytes:
        """Return the key of all that steers a search. The baseline vouches for any file that the compiler reads."""
        options, jobs = request.options, unit.expansion.jobs
        programs = [(path, stamp(path)) for path in (pool.library, *(job[0] for job in jobs))]
        tools = (pool.info.llvm_version, unit.compiler, programs, unit.expansion.wrapped)
        excluded = options.excluded and (self.options.exclude, sorted(filter(options.excluded, symbols_of(unit, pool))))
        settings = (request.objective, replace(options, excluded=None, progress=None), excluded)
        command = _SCRATCH_FOLDER.sub("", ascii((unit.flags, jobs, tools, settings)))
        modules = [value for each in fields(unit) if isinstance(value := getattr(unit, each.name), bytes)]
        baseline = (unit.baseline.content, unit.baseline.frames)
        return cache_key("outcome", code_identity(), self._policy_key, command, modules, baseline)

    def _note_matches(self, unit: Unit, pool: EnginePool) -> None:
        with suppress(CompileFailure):  # the search meets it too, and keeps the baseline
            names = symbols_of(unit, pool)
            matched = {pattern: any(map(FunctionPatterns([pattern]), names)) for pattern in self.options.exclude}
            with self._lock:
                self._matched = {each: found or self._matched.get(each, False) for each, found in matched.items()}
