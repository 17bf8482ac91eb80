"""Mining actions: evolve lists of passes across functions, then keep the few that together help the most."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from passopt import catalogue
from passopt.catalogue import Passes
from passopt.corpus.sampling import TaskSampler
from passopt.engines.pool import EnginePool
from passopt.mining.probe import LARGEST_GAIN, Probe, fresh_probes

_GENERATION = 12  # functions searched side by side, from the same parents
_PARENTS = 10
_EDITS = 50
_LONGEST = 30  # past this many passes, a shorter list of equal size is taken
_PIECES = 6


@dataclass(frozen=True)
class Mined:
    starts: list[Passes]  # the best alone comes first; each next adds the most to those before it
    pieces: list[Passes]


def _mutate(passes: Passes, mate: Passes, names: Passes, odds: NDArray[np.float64], rng: np.random.Generator) -> Passes:
    for _ in range(rng.choice((1, 1, 2, 3))):
        at, kind = int(rng.integers(len(passes) + 1)), rng.random()
        new = tuple(names[index] for index in rng.choice(len(names), rng.choice((1, 1, 2)), p=odds))
        if kind < 0.15 and passes:
            unwanted = passes[at - 1]
            passes = tuple(name for name in passes if name != unwanted)
        elif kind < 0.35:
            passes = passes[:at] + passes[at + int(rng.integers(1, 4)) :]
        elif kind < 0.45:
            passes = passes[:at] + mate[len(mate) * at // max(1, len(passes)) :]
        else:
            at = 0 if kind < 0.55 else len(passes) if kind < 0.7 else at
            passes = passes[:at] + new + passes[at:]
    return passes


def _evolve(probes: Sequence[Probe], pool: EnginePool, seed: int) -> list[Passes]:
    """Each function's search starts from earlier winners, so edits that help many functions pile up."""
    names = tuple(name for name in catalogue.FUNCTION_PASSES if name in pool.info.passes)
    winners, lead, trials = [probes[0].task.stock], [0.0], [0]
    helped = Counter(names * 3)

    def climb(index: int) -> tuple[Passes, dict[int, float], list[str]]:
        probe, rng = probes[index], np.random.default_rng([seed, index])
        # Thompson sampling on how far each list has been ahead of the others.
        draws = (np.array(lead) + 0.004) / (np.array(trials) + 2) + rng.normal(0, 0.008 / np.sqrt(np.add(trials, 2)))
        parents = {int(at): probe.gain(winners[at]) for at in np.argsort(-draws)[:_PARENTS]}
        best, added = winners[max(parents, key=parents.__getitem__)], list[str]()
        odds = np.array([helped[name] for name in names]) ** 0.7
        for _ in range(_EDITS):
            child = _mutate(best, winners[rng.choice(list(parents))], names, odds / odds.sum(), rng)
            if probe.gain(child) > probe.gain(best):
                added += Counter(child) - Counter(best)
                best = child
            elif probe.gain(child) == probe.gain(best) and _LONGEST <= len(best) > len(child):
                best = child
        return best, parents, added

    for first in tqdm(range(0, len(probes), _GENERATION), "evolving", disable=None):
        for best, parents, added in list(pool.threads.map(climb, range(first, min(len(probes), first + _GENERATION)))):
            middle = float(np.median(list(parents.values())))
            for at, gain in parents.items():
                lead[at] += float(np.clip(gain - middle, -0.03, 0.03))
                trials[at] += 1
            helped.update(added)
            if best not in winners:
                winners, lead, trials = [*winners, best], [*lead, 0.0], [*trials, 0]
    return winners


def greedy_cover(gains: NDArray[np.float64], count: int) -> list[int]:
    """Columns, in the order that most raises the mean of each row's best so far."""
    chosen: list[int] = []
    best = np.full(len(gains), -np.inf)
    for _ in range(min(count, gains.shape[1])):
        totals = np.maximum(gains, best[:, None]).sum(axis=0) + 1e-3 * gains.sum(axis=0)
        totals[chosen] = -np.inf
        chosen.append(int(totals.argmax()))
        best = np.maximum(best, gains[:, chosen[-1]])
    return chosen


def _gains(probes: Sequence[Probe], lists: Sequence[Passes], pool: EnginePool) -> NDArray[np.float64]:
    rows = pool.threads.map(lambda probe: [probe.gain(passes) for passes in lists], probes)
    return np.array(list(tqdm(rows, "comparing", len(probes), disable=None))).clip(-LARGEST_GAIN, LARGEST_GAIN)


def mine_sequences(sampler: TaskSampler, pool: EnginePool, functions: int, starts: int, seed: int = 0) -> Mined:
    """Evolve on `functions` functions, and choose on as many others, with fewer lists as the evidence grows."""
    probes = list(fresh_probes(sampler, pool, np.random.default_rng(seed), 2 * functions))
    judges = probes[len(probes) // 2 :]
    winners = _evolve(probes[: max(1, len(probes) // 2)], pool, seed)
    stock_pairs = set(pairwise(catalogue.STOCK))
    pairs = Counter(
        pair for passes in winners for pair in dict.fromkeys(pairwise(passes[-4:])) if pair not in stock_pairs
    )
    for share, kept in ((0.12, 3 * starts), (0.4, 3 * starts // 2), (1.0, starts)):
        gains = _gains(judges[: max(1, int(share * len(judges)))], winners, pool)
        winners = [winners[index] for index in greedy_cover(gains, kept)]
    return Mined(winners, [pair for pair, _ in pairs.most_common(_PIECES)])
