"""Testing one lever program: what a user would get from passopt, against what the compiler alone gives."""

import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from passopt.compiler.invocation import run_compiler
from passopt.compiler.toolchain import Compiler, embedded_compiler
from passopt.compiler.unit import Unit
from passopt.corpus.targets import WASM
from passopt.difftest import execution
from passopt.difftest.execution import NOT_LINKED, Difference, differences, link_image, measure, secret_differences
from passopt.difftest.generator.lever_programs import LeverProgram, lever_program
from passopt.difftest.programs import SOURCES
from passopt.difftest.trial import BaseTrial, TrialFinding, TrialOptions, TrialTally, WatchedPool, cause_of, passes_in
from passopt.errors import CompileFailure, ToolchainError
from passopt.objectives.objective import objective_named
from passopt.plans.lever import Sampling
from passopt.plans.plan import Plan, load_plan
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome

_LAUNCHER = "import sys; from passopt.launcher.launch import launch; sys.exit(launch(sys.argv[1:]))"
SEEDS_WITH_ONE_BACKEND = 200  # each set of back-end options needs a worker of its own
LTO_PERIOD = 61  # a prime, so that LTO meets every target. It is rare since it starts the launcher anew
_PROGRAMS_FOR_A_SEED = 24  # at most, until passopt changes one
_SEARCH_SHARE = 0.5


def _build(command: Sequence[str | Path], folder: Path, environment: Mapping[str, str] | None = None) -> None:
    if (done := execution.call(command, folder, environment)).returncode:
        raise ToolchainError(f"an LTO build failed: {done.stderr.decode(errors='replace').strip()[-400:]}")


def link_both_ways(
    program: LeverProgram, natives: Sequence[Path], compiler: Compiler, budget: int, policy: Path | None
) -> tuple[Path, Path, list[Plan]]:
    """Return the compiler's image, passopt's, and the plan of the link if there is one. All lie beside the sources."""
    folder, clang = program.driver.parent, (*compiler.command, *program.flags, "-Oz", "-flto")
    _build([*clang, "-c", *program.sources], folder)
    link = [*clang, "-fuse-ld=lld", "-nostdlib", "-static", *(path.name for path in natives)]
    link += [source.with_suffix(".o").name for source in program.sources]
    link += [f"-Wl,{flag}" for flag in (*program.link_flags, "--threads=1", *execution.runtime_options(program.target))]
    link += ["--no-wasm-opt"] * (program.target == WASM)  # what that does to stacks and secrets is not under test
    _build([*link, "-o", "baseline"], folder)
    (folder / "passopt.toml").write_text("[cache]\nmegabytes = 0\n")  # it also hides any in the folders above
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PASSOPT_")} | {
        "PASSOPT_LIBLLVM": os.environ.get("PASSOPT_LIBLLVM", ""),
        "PASSOPT_BUDGET": str(budget),
        "PASSOPT_POLICY": str(policy.resolve()) if policy else "",
        "PASSOPT_CACHE_DIR": str(folder / "cache"),
        "PASSOPT_PLANS": "record",
        "PASSOPT_PLANS_DIR": str(folder / "plans"),
    }
    _build([sys.executable, "-P", "-c", _LAUNCHER, *link, "-o", "result"], folder, environment)
    return folder / "baseline", folder / "result", list(map(load_plan, folder.glob("plans/result.link.*.json")))


@dataclass(frozen=True)
class _Change:
    origin: str  # "policy", "replayed" or "LTO"
    plans: Sequence[Plan]
    baseline: Path
    result: Path | None  # None if it did not link
    outcomes: Sequence[Outcome] = ()


def _levers(change: _Change) -> Iterator[str]:
    """Yield those that the kept plans use, and what became of the files' functions."""
    for plan in change.plans:
        decisions = objective_named(plan.objective).decisions(plan)
        yield from (each.part for each in decisions if each.passes or each.function)
        yield from ["a function put back"] * bool(plan.stage and plan.stage.stock)
    for outcome in change.outcomes:
        before, after = outcome.baseline.functions.keys(), outcome.result.functions.keys()
        yield from ["a function inlined away"] * bool(before - after)
        yield from ["a function that clang's object lacks"] * bool(after - before)


class LeverTrial(BaseTrial):
    """Draws programs for one seed until passopt changes one, and compares that one with its baseline."""

    def __init__(self, seed: int, target: str, compiler: Compiler, pool: WatchedPool, options: TrialOptions) -> None:
        super().__init__(compiler, pool, options)
        self._seed, self._target, self._rng = seed, target, random.Random(f"plans {seed}")
        self._search_options = SearchOptions(options.budget, seed)

    def run(self) -> TrialTally:
        can_link = self._objective.never_larger and self._pool.info.runs_modules and self._options.budget > 0
        lto = can_link and self._seed % LTO_PERIOD == LTO_PERIOD - 1
        for number in range(_PROGRAMS_FOR_A_SEED):
            with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
                program = lever_program(f"{self._seed} {number}", self._target, Path(scratch), lto)
                if change := self._linked_with_lto(program) if lto else self._linked(program):
                    self._compare(program, change)
                    break
            self._tally.skipped["passopt left the program as it was"] += 1
        return self._tally

    def _replayed(self, unit: Unit) -> Outcome:
        objective, extra = self._objective(unit, self._pool, self._search_options), self._options.extra_passes
        shared = random.Random(f"back end {self._seed // SEEDS_WITH_ONE_BACKEND} {self._target}")
        try:
            plan = objective.random_plan(Sampling(self._rng, shared, self._objective.never_larger, extra))
        except CompileFailure as failure:
            self._tally.failures[cause_of(failure)] += 1
            plan = objective.plan_type()
        return objective.replay(plan, bool(extra))

    def _natives(self, program: LeverProgram) -> list[bytes]:
        """Return the runtime and the driver. They are linked first, so that no change moves or pads them."""
        compiler, flags = embedded_compiler(), (*program.flags, "-O0", "-fno-pic", "-ffreestanding")
        driver = run_compiler(compiler, flags, program.driver, "c")[0]
        return [execution.runtime_object(compiler, self._target, "harness.c"), driver]

    def _linked(self, program: LeverProgram) -> _Change | None:
        units = self._units(program.sources, program.flags)
        ways: dict[str, Callable[[Unit], Outcome]] = {}
        if not self._options.budget or self._rng.random() > _SEARCH_SHARE:
            ways["replayed"] = self._replayed
        if self._options.budget:
            ways["policy"] = partial(self._search, seed=self._seed)
        for origin, optimise in ways.items():
            outcomes = list(map(optimise, units))
            if all(outcome.result.content == outcome.baseline.content for outcome in outcomes):
                continue
            natives, baseline, result = self._natives(program), *map(program.driver.with_name, ("baseline", "result"))
            originals = natives + [each.baseline.content for each in outcomes]
            if errors := link_image(baseline, self._target, originals, program.link_flags):
                raise ToolchainError(f"the baseline of lever program {self._seed} {NOT_LINKED}: {errors[:400]}")
            results = natives + [each.result.content for each in outcomes]
            errors = link_image(result, self._target, results, program.link_flags)
            return _Change(origin, [each.plan for each in outcomes], baseline, None if errors else result, outcomes)
        return None

    def _linked_with_lto(self, program: LeverProgram) -> _Change | None:
        natives = [program.driver.with_name(name) for name in ("harness.o", "main.o")]
        for path, content in zip(natives, self._natives(program), strict=True):
            path.write_bytes(content)
        options = self._options
        baseline, result, plans = link_both_ways(program, natives, self._compiler, options.budget, options.policy)
        return None if baseline.read_bytes() == result.read_bytes() else _Change("LTO", plans, baseline, result)

    def _compare(self, program: LeverProgram, change: _Change) -> None:
        before, tally = measure(change.baseline, self._target), self._tally
        if not (before.behaviour.succeeded and before.checks):
            raise ToolchainError(f"the baseline of lever program {self._seed} fails: {before.behaviour.ending}")
        tally.programs[self._target] += 1
        tally.builds[change.origin] += 1
        tally.kinds.update({*program.kinds, *["several files"] * (len(program.sources) > 1)})
        tally.levers.update(set(_levers(change)))
        passes = [name for plan in change.plans for name in passes_in(plan)]
        tally.passes.update(passes)
        found = [Difference("output", NOT_LINKED)]
        if after := change.result and measure(change.result, self._target):
            found = list(differences(before, after, self._search_options.frame_growth, self._objective.never_larger))
            found += secret_differences(before, after) if program.has_secrets and after.behaviour.succeeded else ()
        if first_of_each := {each.problem: each.detail for each in reversed(found)}:
            name, lto = f"lever-{self._seed}", change.origin == "LTO"
            files = (*program.sources, program.driver, SOURCES / "harness.h", change.baseline, change.result)
            plans = dict(zip(["link"] if lto else [path.stem for path in program.sources], change.plans, strict=False))
            flags = (*program.flags, *["-flto"] * lto)
            folder = self._save(f"{name}-{self._target}-{change.origin}", filter(None, files), flags, plans)
            for problem, detail in first_of_each.items():
                tally.problems[f"{problem}, in {' + '.join(sorted(set(program.kinds)))}"] += 1
                finding = TrialFinding(name, self._target, change.origin, f"{problem}: {detail}", [], str(folder))
                tally.mismatches.append(finding)
