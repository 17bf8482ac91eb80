"""Examples to clone a policy from: states of a search, each with what many actions really gained there."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from passopt.corpus.sampling import TaskSampler
from passopt.mining.evaluator import LARGEST_GAIN, FunctionEvaluator, draw_evaluators
from passopt.policy.actions import STOP, ActionSet
from passopt.policy.episode import Episode
from passopt.policy.network import REWARD_SCALE, Floats

Rows = list[tuple[Floats, Floats]]  # inputs and gains, from one function

_GENERATION = 50
_EDITS_AT_EACH_LEVEL = (22, 16, 16)  # a level is reached by the best edit of the one before
_VIEWS = 3  # of each measured state, with different histories


@dataclass(frozen=True)
class Examples:
    """Inputs of a network, each with the gains that were measured for its outputs."""

    inputs: Floats
    gains: Floats  # for each output; NaN where it was not measured
    groups: NDArray[np.int64]  # rows of one group come from one function

    @classmethod
    def of(cls, groups: Iterable[Rows]) -> "Examples":
        rows = [(inputs, gains, index) for index, group in enumerate(groups) for inputs, gains in group]
        return cls(*(np.array([row[column] for row in rows]) for column in range(3)))

    def of_groups(self, wanted: NDArray[np.int64]) -> "Examples":
        rows = np.isin(self.groups, wanted)
        return Examples(self.inputs[rows], self.gains[rows], self.groups[rows])


def _function_examples(
    evaluator: FunctionEvaluator, actions: ActionSet, odds: NDArray[np.float64], rng: np.random.Generator
) -> Iterator[tuple[Floats, Floats]]:
    starts, replayed = evaluator.starts(actions), partial(evaluator.episode, actions)
    gain = {index: evaluator.gain(actions[index].passes) for index in starts}
    if max(gain.values()) == -1:
        return

    def example(episode: Episode, edits: Sequence[int] = ()) -> tuple[Floats, Floats]:
        here = evaluator.gain(episode.passes) if episode.current else 0.0
        gains = np.full(len(actions), np.nan, np.float32)
        for action in (*starts, *edits):
            gains[action] = REWARD_SCALE * np.clip(evaluator.gain(episode.candidate(action)) - here, 0, LARGEST_GAIN)
        gains[~episode.mask()] = np.nan
        return episode.observation(), gains

    def some(choices: Sequence[int], most: int) -> list[int]:
        """Draw up to `most` of `choices`. A search favours the first starts, so this does too."""
        keys = rng.random(len(choices)) * (np.arange(len(choices)) + 2)
        return [choices[at] for at in np.argsort(keys)[: rng.integers(most + 1)]]

    yield example(replayed([]))
    for most in (1, 2, 4, 8, 16):
        yield example(replayed(some(starts, most) or starts[:1]))
    winner = max(some(starts, 12) or starts[:1], key=gain.__getitem__)
    losers = [index for index in starts if gain[index] < gain[winner]]
    path = [winner]
    for count in _EDITS_AT_EACH_LEVEL:
        episode = replayed(path)
        weights = odds * episode.mask()
        weights[[STOP, *actions.starts]] = 0
        count = min(count, int(np.count_nonzero(weights)))
        edits = rng.choice(len(actions), count, replace=False, p=weights / weights.sum()).tolist()
        here = evaluator.gain(episode.passes)
        outcomes = {action: evaluator.gain(episode.candidate(action)) - here for action in edits}
        for _ in range(_VIEWS):
            failed = some([action for action in edits if outcomes[action] < 0], 4)
            seen = replayed([*rng.permutation([winner, *some(losers, 12)]).tolist(), *path[1:], *failed])
            if seen.passes == episode.passes:
                yield example(seen, edits)
        if max(outcomes.values()) <= 0:
            return
        path.append(max(outcomes, key=outcomes.__getitem__))


def action_examples(sampler: TaskSampler, actions: ActionSet, functions: int, seed: int) -> list[Rows]:
    """Measure actions on `functions` functions. Edits that have gained are measured more often; no label changes."""
    totals, counts = np.zeros(len(actions)), np.zeros(len(actions))
    groups: list[Rows] = []
    evaluators = draw_evaluators(sampler, np.random.default_rng([seed, 1]), functions)
    with tqdm(desc="examples", total=functions, disable=None) as progress:
        while generation := list(zip(range(len(groups), len(groups) + _GENERATION), evaluators, strict=False)):
            odds = (totals + 0.2 * 10) / (counts + 10) + 0.02

            def examples_of(job: tuple[int, FunctionEvaluator], odds: NDArray[np.float64] = odds) -> Rows:
                return list(_function_examples(job[1], actions, odds, np.random.default_rng([seed, job[0]])))

            for group in list(sampler.pool.threads.map(examples_of, generation)):
                groups.append(group)
                for _, gains in group:
                    totals, counts = totals + np.nan_to_num(np.minimum(gains, 3)), counts + ~np.isnan(gains)
            progress.update(len(generation))
    return groups
