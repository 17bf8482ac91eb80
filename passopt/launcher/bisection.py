"""Finding the change that makes a user's test fail: a file, then one step of its plan."""

import os
import shutil
import subprocess
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from signal import SIGKILL

from msgspec import json
from msgspec.structs import replace

from passopt.catalogue import split_pipeline
from passopt.errors import InputError
from passopt.launcher.plans import BISECT_VARIABLE, Suspect
from passopt.plans.plan import Plan


@dataclass(frozen=True)
class Step:
    part: str  # "stage", "backend", "inlining", "function" or "ending"
    function: str | None = None  # None for a pass that the remaining functions share
    passes: str = ""  # the pass or pipeline, the back-end option, or the inlining decision
    position: int | None = None  # of the pass in the function's list, from 1


@dataclass(frozen=True)
class Culprit:
    file: str
    step: Step
    builds: int


def steps_of(plan: Plan, functions: Sequence[str]) -> list[Step]:
    """Return the plan's decisions, in the order in which they take effect.

    The functions that a repair put back are part of the stage: a trial without that would bring their flaws back.
    """
    assert plan.stage
    steps = [Step("stage", passes=plan.stage.pipeline)]
    steps += [Step("backend", passes=option) for option in plan.stage.backend]
    steps += [Step("inlining", name, way) for name, way in plan.stage.inlining.items()]
    for name in (*dict.fromkeys((*functions, *plan.functions)), None):
        passes = split_pipeline(plan.default if name is None else plan.passes_of(name))
        steps += [Step("function", name, each, position) for position, each in enumerate(passes, 1)]
    return [*steps, Step("ending", passes=plan.ending)]


def partial_plan(plan: Plan, steps: Sequence[Step]) -> Plan:
    """`plan` with only `steps` of it."""
    assert plan.stage
    taken = {step.function for step in steps if step.part == "inlining"}
    inlining = {name: way for name, way in plan.stage.inlining.items() if name in taken}
    backend = tuple(step.passes for step in steps if step.part == "backend")
    lists: dict[str | None, list[str]] = {name: [] for name in plan.functions}
    for step in steps:
        if step.part == "function":
            lists.setdefault(step.function, []).append(step.passes)
    return replace(
        plan,
        stage=replace(plan.stage, inlining=inlining, backend=backend),
        functions={name: ",".join(passes) for name, passes in lists.items() if name is not None},
        default=",".join(lists.get(None, ())),
        ending=plan.ending if steps[-1].part == "ending" else "",
    )


def _first_failing(count: int, fails: Callable[[int], bool]) -> int:
    """The index of the item that tips it, where taking none passes and taking all `count` fails."""
    return bisect_left(range(1, count), True, key=fails)


@dataclass
class _Trials:
    build: Sequence[str]
    test: Sequence[str]
    seconds: float
    folder: Path
    progress: Callable[[str], None]
    builds: int = 0

    def succeeds(self, command: Sequence[str], seconds: float | None = None) -> bool:
        quiet, variables = subprocess.DEVNULL, os.environ | {BISECT_VARIABLE: str(self.folder)}
        try:
            process = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, env=variables, process_group=0)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from error
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            return False
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, SIGKILL)
            process.wait()

    def fails(self, label: str, plans: Mapping[str, Plan] | None = None, rebuilt: Mapping[str, Suspect] = {}) -> bool:
        """Build with `plans` and the baseline elsewhere, or as usual without them, and test."""
        trial = self.folder / "trial"
        shutil.rmtree(trial, ignore_errors=True)
        if plans is not None:
            trial.mkdir()
            for name, plan in plans.items():
                plan.save(trial / f"{name}.json")
        self.builds += 1
        built = self.succeeds(self.build)
        for name, suspect in rebuilt.items() if built else ():
            if not (trial / f"{name}.seen").exists():
                raise InputError(
                    f"the build command did not build {suspect.name} again: it must rebuild, as make -B does"
                )
        passed = built and self.succeeds(self.test, self.seconds)
        self.progress(f"{label}: {'passes' if passed else 'fails' if built else 'does not build'}")
        return not passed


def _search(trials: _Trials) -> Culprit:
    failed = trials.fails("as usual")
    found = {path.stem: json.decode(path.read_bytes(), type=Suspect) for path in trials.folder.glob("*.json")}
    if not found:
        raise InputError(
            "passopt changed no object in this build: it must rebuild, as make -B does, through passopt cc"
        )
    if not failed:
        raise InputError("the test passes, so there is nothing to bisect")
    if trials.fails("with the compiler's own objects", {}, found):
        raise InputError("the build or the test fails with the compiler's own objects too")
    names = sorted(found, key=lambda name: (found[name].name, name))
    plans = [(name, json.decode(found[name].plan, type=Plan)) for name in names]
    index = _first_failing(len(plans), lambda n: trials.fails(f"{n} of {len(plans)} files", dict(plans[:n]), found))
    (name, plan), earlier = plans[index], dict(plans[:index])
    steps = steps_of(plan, found[name].functions)

    def fails_after(n: int) -> bool:
        label = f"{n} of {len(steps)} steps in {found[name].name}"
        return trials.fails(label, earlier | {name: partial_plan(plan, steps[:n])}, found)

    step = steps[_first_failing(len(steps), fails_after)]
    return Culprit(found[name].name, step, trials.builds)


def find_culprit(build: Sequence[str], test: Sequence[str], seconds: float, progress: Callable[[str], None]) -> Culprit:
    """`build` must rebuild everything through `passopt cc`. A test that runs past `seconds` has failed."""
    with tempfile.TemporaryDirectory(prefix="passopt-bisect-") as folder:
        trials = _Trials(build, test, seconds, Path(folder), progress)
        culprit = _search(trials)
        shutil.rmtree(Path(folder, "trial"))
        trials.succeeds(build)  # or the tree would be left with half a plan's objects
        return culprit
