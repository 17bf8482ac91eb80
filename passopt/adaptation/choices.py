"""What a policy is fine-tuned on: its first few choices for a function, each with what every start would have saved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from passopt.adaptation.list_search import saved_bytes
from passopt.engines.pool import EnginePool
from passopt.mining.probe import Probe
from passopt.policy.actions import ActionSet
from passopt.policy.episode import Episode
from passopt.policy.network import Floats, Policy

_TRIES = 3
_HISTORIES = 3
_EXPLORATION = 3.0  # the temperature at which a history's starts are drawn


@dataclass(frozen=True)
class Choices:
    observations: Floats
    savings: Floats  # for each start; NaN where it is not legal
    functions: NDArray[np.int64]  # rows with the same number come from one function

    def of_functions(self, wanted: NDArray[np.int64]) -> "Choices":
        rows = np.isin(self.functions, wanted)
        return Choices(self.observations[rows], self.savings[rows], self.functions[rows])


def measure_starts(probe: Probe, actions: ActionSet, pool: EnginePool) -> Floats:
    """The bytes that each start saves; NaN for those that the engine cannot run."""
    available = actions.available(pool.info.passes)
    return np.array(
        [saved_bytes(probe, actions[i].passes) if available[i] else np.nan for i in actions.starts], np.float32
    )


def _rows(policy: Policy, probe: Probe, pool: EnginePool, rng: np.random.Generator) -> Iterator[tuple[Floats, Floats]]:
    actions = policy.actions
    saved, available = measure_starts(probe, actions, pool), actions.available(pool.info.passes)
    for _ in range(_HISTORIES):
        episode = Episode(probe.task, actions, available)
        if probe.task.optimised:
            episode.record((), probe.measure(()))
        for _ in range(_TRIES):
            if not (legal := episode.mask()[actions.starts]).any():
                break
            observation = episode.observation()
            gained = np.maximum(0, saved - saved_bytes(probe, episode.passes)) if episode.current else saved
            yield observation, np.where(legal, gained, np.nan).astype(np.float32)
            logits = policy.scores(observation).actions[actions.starts] + _EXPLORATION * rng.gumbel(size=len(legal))
            action = int(actions.starts[np.argmax(np.where(legal, logits, -np.inf))])
            episode.record(actions[action].passes, probe.measure(actions[action].passes), action)


def gather_choices(policy: Policy, probes: Sequence[Probe], pool: EnginePool, seed: int) -> Choices:
    def rows_of(index: int) -> list[tuple[Floats, Floats, int]]:
        return [(*row, index) for row in _rows(policy, probes[index], pool, np.random.default_rng([seed, index]))]

    rows = [row for found in pool.threads.map(rows_of, range(len(probes))) for row in found]
    return Choices(*(np.array(column) for column in zip(*rows, strict=True)))
