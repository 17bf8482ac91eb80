"""The search for the code generator's passes that each function is smaller without, once it has its IR passes."""

from collections.abc import Sequence

from msgspec.structs import replace

from passopt.engines.features import FEATURE_NAMES
from passopt.engines.interface import Measurement, Slice, Transform
from passopt.errors import CompileFailure
from passopt.levers.codegen_options import toggled
from passopt.levers.skipped_passes import SKIPPABLE, options_with, skips_of
from passopt.objects.contents import Processor
from passopt.plans.plan import Plan
from passopt.plans.task import FunctionTask
from passopt.policy.episode import Episode
from passopt.search.evaluator import Evaluator
from passopt.search.vetting import Vetting

Change = tuple[str, str]  # a function, and the option to toggle for it

_BLOCKS, _LOOPS = FEATURE_NAMES.index("blocks"), FEATURE_NAMES.index("loops")
_NEEDS_A_LOOP = ("-disable-machine-licm", "-disable-lsr")
_NEEDS_BRANCHES = ("-disable-machine-sink", "-disable-block-placement")
_FEWEST_INSTRUCTIONS = 8
# Bytes saved for a thousand instructions tried, on the development programs. What saved next to nothing is left out.
_WORTH: dict[str, dict[str, float]] = {
    Processor.ARM: {
        "-disable-machine-cse": 7,
        "-disable-machine-sink": 6,
        "-disable-constant-hoisting": 2,
        "-disable-machine-licm": 1.5,
    },
    Processor.RISCV: {
        "-enable-misched=false": 12,
        "-disable-machine-licm": 10,
        "-disable-machine-sink": 10,
        "-disable-constant-hoisting": 3,
        "-disable-lsr": 1,
    },
    Processor.X86_64: {
        "-disable-x86-lea-opt": 12,
        "-disable-machine-cse": 4,
        "-disable-machine-sink": 4,
        "-disable-lsr": 2.5,
        "-disable-block-placement": 2,
    },
    Processor.AARCH64: {
        "-disable-machine-cse": 4,
        "-disable-machine-sink": 4,
        "-disable-lsr": 2,
        "-disable-machine-licm": 2,
    },
}


def changes_to_try(evaluator: Evaluator, tasks: Sequence[FunctionTask], tries: int) -> list[Change]:
    """Return the most promising changes that `tries` pay for. A large function has more bytes to save."""
    ranked, work, chosen = [], float(tries), list[Change]()
    for task in tasks if evaluator.builder.can_skip else ():
        features, weight = task.slice.features, evaluator.budget.weight(task.instructions)
        for option, worth in _WORTH.get(task.architecture, {}).items():
            idle = option in _NEEDS_A_LOOP * (not features[_LOOPS]) + _NEEDS_BRANCHES * (features[_BLOCKS] < 3)
            if not idle and task.instructions >= _FEWEST_INSTRUCTIONS:
                ranked.append((-worth * task.instructions / (1 + weight), task.name, option, weight))
    for _, name, option, weight in sorted(ranked):
        if len(chosen) < tries and weight <= work:
            chosen.append((name, option))
            work -= weight
    return chosen


class SkipSearch:
    """Toggles one pass at a time for each function, on the IR that its episode has left."""

    def __init__(self, evaluator: Evaluator, plan: Plan, vetting: Vetting, episodes: Sequence[Episode]) -> None:
        self._evaluator, self._plan, self._vetting = evaluator, plan, vetting
        self._episodes = {episode.task.name: episode for episode in episodes if episode.steps}
        self._slices: dict[str, Slice] = {}
        self.skips: dict[str, tuple[str, ...]] = {}  # of the functions whose passes it has changed
        self.best = {name: episode.current for name, episode in self._episodes.items()}  # None if no try passed

    def run(self, changes: Sequence[Change]) -> None:
        """Try `changes`. A function that the checks have set back first tries to skip nothing, which is free."""
        if self._evaluator.builder.can_skip:
            behind = [name for name, episode in self._episodes.items() if episode.set_back]
            self._round({name: () for name in behind if skips_of(self._plan, name)}, charged=False)
        for option in SKIPPABLE:
            names = [name for name, each in changes if each == option and name in self._episodes]
            self._round({name: toggled(self.skips.get(name, skips_of(self._plan, name)), option) for name in names})

    def _round(self, wanted: dict[str, tuple[str, ...]], charged: bool = True) -> None:
        evaluator = self._evaluator
        measured = evaluator.builder.pool.threads.map(self._measure, wanted, wanted.values())
        for (name, skips), found in zip(wanted.items(), measured, strict=True):
            task, best = self._episodes[name].task, self.best[name]
            if charged:
                evaluator.budget.spend_on_function(task.instructions)
                evaluator.report()
            if isinstance(found, CompileFailure):
                evaluator.budget.note(found)
                continue
            better = task.admits(found) and not (best and best.size <= found.size)
            if better and not self._vetting.vetted(task, found).refused:
                self.skips[name], self.best[name] = skips, replace(found, content=b"")

    def _measure(self, name: str, skips: tuple[str, ...]) -> Measurement | CompileFailure:
        pool, episode = self._evaluator.builder.pool, self._episodes[name]
        try:
            if name not in self._slices:  # the IR passes run once
                piece, passes = episode.task.slice, pool.spell(",".join(episode.passes))
                job = Transform(default=passes, backend=piece.backend)
                self._slices[name] = replace(piece, bitcode=pool.transform(piece.bitcode, job)) if passes else piece
            return pool.attempt(replace(self._slices[name], own_backend=options_with(self._plan, skips)), ())
        except CompileFailure as failure:
            return failure
