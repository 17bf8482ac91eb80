"""One function's search, as the policy sees it. Training and inference both use this, so they cannot differ."""

import copy
import math
from typing import Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from passopt.catalogue import Passes
from passopt.engines.features import FEATURE_NAMES
from passopt.engines.interface import Measurement
from passopt.objects.contents import Processor
from passopt.plans.task import FunctionTask
from passopt.policy.actions import MAX_PASSES, STOP, ActionSet

ARCHITECTURES = (Processor.X86_64.value, Processor.AARCH64.value, Processor.ARM.value, Processor.RISCV.value)
UNBOUNDED = 1 << 30
_HORIZON = 16  # more steps left than this all look alike
_LONGEST_COUNT = 64
_PROGRESS_NAMES = (
    *("optimised", "measured", "size", "in_baseline", "code_over_baseline", "gain_since_first", "steps"),
    *("steps_since_gain", "steps_left", "repeat_share", "passes"),
)


def observation_names(actions: ActionSet) -> tuple[str, ...]:
    """Return the name of each number in `Episode.observation`, in order."""
    starts = range(len(actions.starts))
    return (
        *FEATURE_NAMES,
        *(f"change_in_{name}" for name in FEATURE_NAMES),
        *ARCHITECTURES,
        *_PROGRESS_NAMES,
        *(f"runs_{name}" for name in actions.drops),
        *(f"tried_start_{index}" for index in starts),
        *(f"excess_of_start_{index}" for index in starts),
    )


class Episode:
    """A list of passes for one function, edited an action at a time. Each step is one try.

    With `keep_best`, a step that makes the function larger is undone, so the episode is the search itself and its
    return is the gain of the best try. The first measured step always stands, since nothing is known before it.
    """

    def __init__(
        self,
        task: FunctionTask,
        actions: ActionSet,
        available: NDArray[np.bool_],
        length: int = UNBOUNDED,
        keep_best: bool = True,
        retry: bool = True,
    ) -> None:
        self.task, self.actions, self.length, self.keep_best = task, actions, length, keep_best
        self.retry = retry  # whether a gain allows earlier edits again, which costs too much if a try runs a program
        self.passes: Passes = task.stock
        self.current: Measurement | None = None
        self.last: Measurement | None = None  # of the latest step; None if it failed or was not admitted
        self.steps = self.steps_since_gain = 0
        self.stopped = False
        self._available = available
        self._features = np.log1p(np.array(task.slice.features, np.float32))
        self._tried = np.zeros(len(actions), bool)  # from the current IR; starts, from any
        self._start_sizes = np.zeros(len(actions), np.float32)
        self._seen: dict[bytes, Measurement] = {}
        self._first_size = self._repeats = 0

    @property
    def known(self) -> list[bytes]:
        """The digests of the IR that has been compiled already, and needs no second compile."""
        return list(self._seen)

    @property
    def set_back(self) -> bool:
        """Whether the checks have left the function with no list, or with one that does worse than the compiler."""
        if not self.current:
            return self.steps > 0
        refused = not all(map(self.task.admits, self._seen.values()))
        return refused and self.current.code > self.task.baseline_code > 0

    @property
    def truncated(self) -> bool:
        return self.steps >= self.length and not self.stopped

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._tried, twin._start_sizes, twin._seen = self._tried.copy(), self._start_sizes.copy(), dict(self._seen)
        return twin

    def candidate(self, action: int) -> Passes:
        return self.actions[action].apply(self.passes)

    def mask(self) -> NDArray[np.bool_]:
        """Return which actions are legal now: stop, and those that can run, are untried and fit the list."""
        legal = self._available & ~self._tried & (self.actions.added_passes <= max(0, MAX_PASSES - len(self.passes)))
        legal[self.actions.drop_indices] &= self._runs() > 0
        legal[STOP] = True
        return legal

    def can_run(self, action: int) -> bool:
        return bool(self._available[action])

    def pass_over(self, action: int | None) -> None:
        """Mask an action whose list is being looked at, so that the next proposal is another."""
        if action is not None:
            self._tried[action] = True

    def repeat(self, action: int | None, digest: bytes) -> None:
        """Note a list that gave IR which was seen before. That is no try."""
        known = self._seen.get(digest)
        self.last = known if known and self.task.admits(known) else None
        if known and action is not None and self.actions[action].kind == "start":
            self._start_sizes[action] = self.last.size if self.last else np.inf

    def miss(self) -> None:
        """Count a try of other switches that gained nothing. It says nothing against the list."""
        self.steps += 1
        self.steps_since_gain += 1

    def forget(self, digest: bytes) -> None:
        """Let IR that was compiled before count as new, since the code generator now has other switches."""
        self._seen.pop(digest, None)

    def record(self, passes: Passes, measurement: Measurement | None, action: int | None = None) -> bool:
        """Record one try, whose measurement is None if it failed, and return whether the function's IR changed."""
        self.steps += 1
        self.steps_since_gain += 1
        repeat = False
        if measurement:
            repeat = measurement.digest in self._seen
            self._repeats += repeat
            measurement = self._seen.setdefault(measurement.digest, replace(measurement, content=b""))
        self.last = measurement if measurement and self.task.admits(measurement) else None
        if (action := self.actions.start_of.get(passes) if action is None else action) is not None:
            self._tried[action] = True
            if self.actions[action].kind == "start":
                self._start_sizes[action] = self.last.size if self.last else np.inf
        if not self.last:
            return False
        if self.current and self.last.digest == self.current.digest and self.last.size >= self.current.size:
            return False
        # New IR of equal size is taken: it opens other edits.
        if self.keep_best and self.current and (self.last.size + repeat > self.current.size):
            return False
        self._move(passes, self.last)
        return True

    def _move(self, passes: Passes, measurement: Measurement) -> None:
        if not self.current or measurement.size < self.current.size or not self.keep_best:
            self.steps_since_gain = 0
            if self.retry:
                self._tried[:] = self._start_sizes > 0 if self.keep_best else False
        self.passes, self.current = passes, measurement
        self._first_size = self._first_size or measurement.size

    def reopen(self) -> None:
        """Allow every edit again, though no start. An edit may have been tried on another list of the same size."""
        self._tried[:] = self._start_sizes > 0

    def _runs(self) -> NDArray[np.float32]:
        counts = np.zeros(len(self.actions) + 1, np.float32)
        for name in self.passes:
            counts[self.actions.drops.get(name, -1)] += 1
        return counts.take(self.actions.drop_indices)

    def observation(self) -> NDArray[np.float32]:
        task, current = self.task, self.current
        size = max(1, current.size) if current else 1
        change = np.log1p(np.array(current.features, np.float32)) - self._features if current else 0 * self._features
        over_baseline = current.code / task.baseline_code - 1 if current and task.baseline_code else 0.0
        progress = (
            task.optimised,
            current is not None,
            math.log(size),
            task.baseline_code > 0,
            min(0.3, max(-0.3, over_baseline)),
            min(0.3, max(-0.3, 1 - size / self._first_size)) if self._first_size else 0.0,
            math.log1p(min(self.steps, _LONGEST_COUNT)),
            math.log1p(min(self.steps_since_gain, _LONGEST_COUNT)),
            min(self.length - self.steps, _HORIZON) / _HORIZON,
            self._repeats / (self.steps + 1),
            math.log1p(len(self.passes)),
        )
        start_sizes = self._start_sizes[self.actions.starts]
        return np.concatenate(
            (
                self._features,
                change,
                [task.architecture == name for name in ARCHITECTURES],
                progress,
                np.minimum(self._runs(), 3),
                start_sizes > 0,
                np.sqrt(np.clip(start_sizes / size - 1, 0, 0.25)),
            ),
            dtype=np.float32,
        )
