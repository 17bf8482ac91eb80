"""One function's search: the lists whose IR it has seen, the switches that it can toggle, and its best code so far.

The search and the function advisor's training both go through this, so they cannot differ.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace as with_fields
from functools import cached_property
from itertools import islice

import numpy as np
from msgspec.structs import replace

from passopt.catalogue import Passes, split_pipeline
from passopt.checks.machine.code import Code
from passopt.engines.features import FEATURE_NAMES
from passopt.engines.interface import Look, Measurement
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure
from passopt.levers import frame_pointers
from passopt.levers.codegen_options import toggled
from passopt.levers.skipped_passes import options_with, skips_of
from passopt.objects.contents import Processor
from passopt.objects.object_file import read_object
from passopt.plans.plan import Plan
from passopt.policy.advice import Question
from passopt.policy.episode import Episode
from passopt.policy.machine_features import FRAME, MACHINE_FEATURE_NAMES, machine_features, outlined_bytes
from passopt.policy.proposers import Proposal, fading_priority
from passopt.policy.variants import FRAME_POINTER, Floats, Variant, variant_observations
from passopt.search.budget import work_of
from passopt.search.vetting import Vetting

LIST_WORTH = 0.035  # the bytes for each instruction that a list of priority 1 saves on average

_BLOCKS, _LOOPS = FEATURE_NAMES.index("blocks"), FEATURE_NAMES.index("loops")
_NEEDS_A_LOOP = ("-disable-machine-licm", "-disable-lsr")
_NEEDS_BRANCHES = ("-disable-machine-sink", "-disable-block-placement")
_FEWEST_INSTRUCTIONS = 8
_OUTLINING_LOST = 0.4
_MOST_WAITING = 12
_MOST_REPEATS = 100  # proposals in a row that were all seen before
# Bytes saved for a thousand instructions tried, on the development programs. What saved next to nothing is left out.
_SWITCH_WORTH: dict[str, dict[str, float]] = {
    Processor.ARM: {
        "-disable-machine-cse": 7,
        "-disable-machine-sink": 6,
        "-disable-constant-hoisting": 2,
        "-disable-machine-licm": 1.5,
        "-disable-lsr": 1,
    },
    Processor.RISCV: {
        "-enable-misched=false": 12,
        "-disable-machine-licm": 10,
        "-disable-machine-sink": 10,
        "-disable-machine-cse": 6,
        "-disable-constant-hoisting": 3,
        "-disable-lsr": 1,
    },
    Processor.X86_64: {
        FRAME_POINTER: 20,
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
    Processor.WASM32: {  # estimated from what each does to whole files
        "-disable-machine-sink": 6,
        "-disable-machine-cse": 6,
        "-disable-lsr": 4,
        "-disable-machine-licm": 2,
    },
}


class FunctionTries:
    """`look` and `measure` only call the engine, so any thread may run them. The others change the state."""

    def __init__(
        self,
        episode: Episode,
        proposals: Iterator[Proposal],
        plan: Plan,
        allowed: Sequence[str],
        pool: EnginePool,
        vetting: Vetting,
    ) -> None:
        self.episode, self.task, self._proposals = episode, episode.task, proposals
        self._plan, self._pool, self._vetting = plan, pool, vetting
        self.switches = toggled(skips_of(plan, self.task.name), *[FRAME_POINTER] * bool(self.task.slice.attributes))
        self._usual = () if episode.task.optimised else episode.actions.general, self.switches
        self.reference: Variant | None = None  # the best, or until the checks have passed one, the first that was seen
        self.waiting: list[Variant] = []  # lists that were seen and not compiled
        self.failures: list[CompileFailure] = []
        self._proposed: set[Passes] = set()
        self._outcomes: dict[Passes, Measurement | None] = {}  # of lists, as `Episode.last` had them
        self._newest: Passes = ()  # of the proposer's lists
        self._digests: dict[bytes, None] = {}
        self._measured: set[tuple[bytes, tuple[str, ...]]] = set()
        self._toggled: dict[str, int] = {}  # how often each switch was tried
        self._latest: Measurement | None = None
        self._machine: Floats | None = None
        features = self.task.slice.features
        idle = _NEEDS_A_LOOP * (not features[_LOOPS]) + _NEEDS_BRANCHES * (features[_BLOCKS] < 3)
        worth = _SWITCH_WORTH.get(self.task.architecture, {}) if features[0] >= _FEWEST_INSTRUCTIONS else {}
        self._worth = {name: each / 1000 for name, each in worth.items() if name in allowed and name not in idle}

    @property
    def planned(self) -> Passes:
        """The list that the function has if it gets no try."""
        return split_pipeline(self._plan.passes_of(self.task.name))

    @property
    def margin(self) -> float:
        """The bytes that a change must save, since a function that is compiled unlike the others shares less with them.

        A slice cannot show that, so it is a share of what the machine outliner takes from the baseline's function.
        """
        if self.episode.current and (self.episode.passes, self.switches) != self._usual:
            return 0.0
        return self._outlined * _OUTLINING_LOST

    @cached_property
    def _outlined(self) -> float:
        return outlined_bytes(self._vetting.baseline_code, self.task.name)

    @property
    def frame_grew(self) -> bool:
        """Whether no try has passed the checks, and the last had a larger frame than the baseline."""
        return not self.episode.current and self._latest is not None and self._latest.frame > self._baseline[FRAME]

    def own_list(self) -> list[Proposal]:
        """Return the list that the function has now, unless any was proposed before."""
        if self._proposed:
            return []
        episode = self.episode
        self._proposed.add(own := episode.passes if episode.current else self._usual[0])
        return [Proposal(own, fading_priority(episode))]

    def next_lists(self, count: int) -> list[Proposal]:
        """Return up to `count` new proposals. If there are to be several, the first of all is the plan's own list."""
        episode = self.episode
        found = self.own_list() if count > 1 or episode.current or self.task.optimised else []
        count += bool(found and episode.current)
        # A proposer may read how its last list did, and switches may have been tried since.
        episode.last = self._outcomes.get(self._newest)
        for proposal in islice(self._proposals, _MOST_REPEATS if len(found) < count else 0):
            episode.pass_over(proposal.action)
            self._newest, episode.last = proposal.passes, self._outcomes.get(proposal.passes)
            if proposal.passes not in self._proposed:
                self._proposed.add(proposal.passes)
                found.append(proposal)
                if len(found) >= count:
                    break
        return found

    def look(self, proposals: Sequence[Proposal]) -> list[Look | CompileFailure]:
        known, found = list(self._digests), list[Look | CompileFailure]()
        for proposal in proposals:
            try:
                found.append(look := self._pool.look(self.task.slice, proposal.passes, known))
                known = [*known, look.digest]
            except CompileFailure as failure:
                found.append(failure)
        return found

    def saw(self, proposals: Sequence[Proposal], looks: Sequence[Look | CompileFailure]) -> None:
        """Keep the lists that give new IR. The others need no try."""
        for proposal, look in zip(proposals, looks, strict=True):
            if isinstance(look, CompileFailure):
                self.failures.append(look)
            elif look.digest in self._digests:
                self.episode.repeat(proposal.action, look.digest)
                self._outcomes[proposal.passes] = self.episode.last
            else:
                self._digests[look.digest] = None
                variant = Variant(proposal.passes, look, self.switches, proposal.action, proposal.priority)
                self.reference = self.reference or variant
                if (look.digest, self.switches) not in self._measured:
                    self.waiting.append(variant)

    def keep_waiting(self, worths: Sequence[float]) -> None:
        """Forget the least promising lists, if there are many. `worths` begins with those of `waiting`."""
        if len(self.waiting) > _MOST_WAITING:
            best = np.argsort(np.negative(worths[: len(self.waiting)]), kind="stable")[:_MOST_WAITING]
            self.waiting = [self.waiting[at] for at in sorted(best)]

    def variants(self) -> list[Variant]:
        """Return the waiting lists, and then the reference with each switch toggled that is still worth a try."""
        if not (reference := self.reference):
            return []
        toggles = (toggled(self.switches, name) for name in self._worth if self._toggled.get(name, 0) < 2)
        return self.waiting + [
            Variant(reference.passes, reference.look, switches)
            for switches in toggles
            if (reference.look.digest, switches) not in self._measured
        ]

    def question(self, variants: list[Variant]) -> Question:
        def usual(variant: Variant) -> float:
            changed = toggled(variant.switches, *self.switches)
            worth = sum(self._worth[name] * 0.2 ** self._toggled.get(name, 0) for name in changed)
            return (worth if changed else LIST_WORTH * variant.priority) * self.task.instructions

        def observe() -> Floats:
            assert self.reference
            return variant_observations(self.episode, self.reference, variants, self._baseline, self._own_machine())

        return Question("function", observe, 0.1 * work_of(self.task.instructions), list(map(usual, variants)))

    @cached_property
    def _baseline(self) -> Floats:
        return machine_features(self._vetting.baseline_code, self.task.name)

    def _own_machine(self) -> Floats:
        if self._machine is None:
            name, latest = self.task.name, self._latest
            if not (latest and latest.content):
                return np.zeros(len(MACHINE_FEATURE_NAMES), np.float32)
            self._machine = machine_features(Code(read_object(latest.content, {name: latest.frame})), name)
        return self._machine

    def measure(self, variant: Variant) -> Measurement | CompileFailure:
        skips = [name for name in variant.switches if name != FRAME_POINTER]
        options = options_with(self._plan, skips)
        piece = replace(
            self.task.slice,
            bitcode=variant.look.bitcode,
            own_backend=None if set(options) == set(self.task.slice.backend) else options,
            attributes=frame_pointers.ATTRIBUTES if FRAME_POINTER in variant.switches else {},
        )
        try:
            found = self._pool.attempt(piece, ())
        except CompileFailure as failure:
            return failure
        # The engine takes what the look's passes brought in for a part of the slice.
        needed = [name for name in variant.look.declared if name in read_object(found.content, {}).undefined]
        return replace(found, digest=variant.look.digest, symbols=(*found.symbols, *needed))

    def vetted(self, measurement: Measurement) -> Measurement:
        return self._vetting.vetted(self.task, measurement) if self.task.admits(measurement) else measurement

    def record(self, variant: Variant, found: Measurement | CompileFailure) -> bool:
        """Record one try, and return whether it is now the best. Only one that would be is checked."""
        episode, changed = self.episode, toggled(variant.switches, *self.switches)
        self._measured.add((variant.look.digest, variant.switches))
        self._toggled |= {name: self._toggled.get(name, 0) + 1 for name in changed}
        self.waiting = [each for each in self.waiting if each.look is not variant.look or changed]
        if isinstance(found, CompileFailure):
            self.failures.append(found)
        measurement, best = None if isinstance(found, CompileFailure) else found, episode.current
        if measurement and best and (margin := self.margin) and measurement.size > best.size - margin:
            episode.miss()
            episode.pass_over(variant.action)
            return False
        if measurement and (not best or measurement.size < best.size + (not changed)):
            measurement = self.vetted(measurement)
        if changed and best and not (measurement and measurement.size < best.size and self.task.admits(measurement)):
            episode.miss()
            return False
        if measurement:
            episode.forget(measurement.digest)
        taken = episode.record(variant.passes, measurement, variant.action)
        self._outcomes[variant.passes] = episode.last
        if measurement and (taken or not best):
            self._latest, self._machine = measurement, None
        if taken:
            self.reference, self.switches = variant, variant.switches
            others = (each for each in self.waiting if each.look is not variant.look)
            self.waiting = [with_fields(each, switches=self.switches) if changed else each for each in others]
        return taken

    def assume(self, passes: Passes, measurement: Measurement) -> None:
        """Take a first try that was made already, with the plan's switches."""
        self.episode.record(passes, self.vetted(measurement))
        self._latest, self._outcomes[passes] = measurement, self.episode.last
        self._measured.add((measurement.digest, self.switches))

    def try_now(self, passes: Passes, switches: tuple[str, ...] | None = None) -> None:
        """Look at one list and measure it, unless that has been done."""
        try:
            look = self._pool.look(self.task.slice, passes)
        except CompileFailure as failure:
            self.failures.append(failure)
            return
        variant = Variant(passes, look, self.switches if switches is None else switches)
        if (look.digest, variant.switches) not in self._measured:
            self.record(variant, self.measure(variant))
