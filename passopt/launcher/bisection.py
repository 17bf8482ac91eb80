"""Finding the change that makes a user's test fail: a file, then one decision of its plan."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from signal import SIGKILL

from msgspec import json

from passopt.errors import InputError
from passopt.launcher.links.image import original_name
from passopt.launcher.plans import BISECT_VARIABLE, Suspect
from passopt.objectives.objective import objective_named
from passopt.plans.lever import Decision
from passopt.plans.plan import Plan, parse_plan
from passopt.search.reduction import needed


@dataclass(frozen=True)
class Culprit:
    """The first decision that makes the test fail, with its `cause` in words."""

    file: str
    decision: Decision
    cause: str
    builds: int
    is_link: bool

    @property
    def exclusion(self) -> tuple[str, str] | None:
        """The key and the pattern that exclude the code, or None if the decision is one for a whole link."""
        if function := self.decision.function:
            return "functions", original_name(function) if self.is_link else function
        return None if self.is_link else ("files", os.path.basename(self.file))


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
    names = sorted(found, key=lambda name: (found[name].name, name))
    plans = {name: parse_plan(json.decode(found[name].plan), found[name].name) for name in names}

    def fails_in(files: list[str]) -> bool:
        label = f"{len(files)} of {len(names)} files" if files else "with the compiler's own objects"
        return trials.fails(label, {name: plans[name] for name in files}, found)

    if (name := next(needed(names, fails_in), None)) is None:
        raise InputError("the build or the test fails with the compiler's own objects too")
    earlier, objective = (
        {each: plans[each] for each in names[: names.index(name)]},
        objective_named(plans[name].objective),
    )
    decisions = objective.decisions(plans[name], found[name].functions)

    def fails_with(kept: list[Decision]) -> bool:
        label = f"{len(kept)} of {len(decisions)} steps in {found[name].name}"
        return trials.fails(label, earlier | {name: objective.keeping(plans[name], kept)}, found)

    decision = next(needed(decisions, fails_with), decisions[0])  # the first, the early pipeline, is always there
    lever = next(lever for lever in objective.levers if lever.name == decision.part)
    cause = lever.cause.format(**asdict(decision))
    return Culprit(found[name].name, decision, cause, trials.builds, found[name].is_link)


def find_culprit(build: Sequence[str], test: Sequence[str], seconds: float, progress: Callable[[str], None]) -> Culprit:
    """Return what makes `test` fail, or run past `seconds`. `build` must rebuild everything through `passopt cc`."""
    with tempfile.TemporaryDirectory(prefix="passopt-bisect-") as folder:
        trials = _Trials(build, test, seconds, Path(folder), progress)
        culprit = _search(trials)
        shutil.rmtree(Path(folder, "trial"))
        trials.succeeds(build)  # or the tree would be left with half a plan's objects
        return culprit
