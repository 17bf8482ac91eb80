"""Mining actions: evolve lists of passes across functions, keep the few that together help most, and polish them."""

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
from passopt.mining.evaluator import LARGEST_GAIN, Evaluators, draw_evaluators, score_table

_GENERATION = 12  # functions searched side by side, from the same parents
_PARENTS = 10
_EDITS = 50
_LONGEST = 30  # past this many passes, a shorter list of equal size is taken
_FRAGMENTS = 6
_SLOT_ODDS = np.array([6, 4, 3, 2, 2, 2]) / 19
_TEAM_SIZES = (1, 2, 4, 6)  # a function gets few tries or several, and the team should suit both
_RACE = ((24, 0.0), (72, 0.6), (240, 1.3))  # functions so far, and standard errors that an edit must be ahead by
_FUNCTIONS = 480
_CLIP = 0.1


@dataclass(frozen=True)
class Mined:
    starts: list[Passes]  # the best alone comes first; each next adds the most to those before it
    fragments: list[Passes]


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


def _evolve(evaluators: Evaluators, pool: EnginePool, seed: int) -> list[Passes]:
    """Return the best list of each function. A search starts from earlier winners, so widely useful edits pile up."""
    names = tuple(name for name in catalogue.FUNCTION_PASSES if name in pool.info.passes)
    winners, lead, trials = [evaluators[0].task.stock], [0.0], [0]
    helped = Counter(names * 3)

    def climb(index: int) -> tuple[Passes, dict[int, float], list[str]]:
        evaluator, rng = evaluators[index], np.random.default_rng([seed, index])
        # Thompson sampling on how far each list has been ahead of the others.
        draws = (np.array(lead) + 0.004) / (np.array(trials) + 2) + rng.normal(0, 0.008 / np.sqrt(np.add(trials, 2)))
        parents = {int(at): evaluator.gain(winners[at]) for at in np.argsort(-draws)[:_PARENTS]}
        best, added = winners[max(parents, key=parents.__getitem__)], list[str]()
        odds = np.array([helped[name] for name in names]) ** 0.7
        for _ in range(_EDITS):
            child = _mutate(best, winners[rng.choice(list(parents))], names, odds / odds.sum(), rng)
            if evaluator.gain(child) > evaluator.gain(best):
                added += Counter(child) - Counter(best)
                best = child
            elif evaluator.gain(child) == evaluator.gain(best) and _LONGEST <= len(best) > len(child):
                best = child
        return best, parents, added

    for first in tqdm(range(0, len(evaluators), _GENERATION), "evolving", disable=None):
        generation = range(len(evaluators))[first : first + _GENERATION]
        for best, parents, added in list(pool.threads.map(climb, generation)):
            middle = float(np.median(list(parents.values())))
            for at, gain in parents.items():
                lead[at] += float(np.clip(gain - middle, -0.03, 0.03))
                trials[at] += 1
            helped.update(added)
            if best not in winners:
                winners, lead, trials = [*winners, best], [*lead, 0.0], [*trials, 0]
    return winners


def greedy_cover(gains: NDArray[np.float64], count: int) -> list[int]:
    """Return `count` columns, each of which most raises the mean of the rows' best gains so far."""
    chosen: list[int] = []
    best = np.full(len(gains), -np.inf)
    for _ in range(min(count, gains.shape[1])):
        totals = np.maximum(gains, best[:, None]).sum(axis=0) + 1e-3 * gains.sum(axis=0)
        totals[chosen] = -np.inf
        chosen.append(int(totals.argmax()))
        best = np.maximum(best, gains[:, chosen[-1]])
    return chosen


def mine_sequences(sampler: TaskSampler, functions: int, starts: int, seed: int = 0) -> Mined:
    """Evolve lists on `functions` functions, and choose among them on as many others, by successive halving."""
    evaluators = list(draw_evaluators(sampler, np.random.default_rng(seed), 2 * functions))
    others = evaluators[len(evaluators) // 2 :]
    winners = _evolve(evaluators[: max(1, len(evaluators) // 2)], sampler.pool, seed)
    stock_pairs = set(pairwise(catalogue.STOCK))
    pairs = Counter(
        pair for passes in winners for pair in dict.fromkeys(pairwise(passes[-4:])) if pair not in stock_pairs
    )
    for share, kept in tqdm(((0.12, 3 * starts), (0.4, 3 * starts // 2), (1.0, starts)), "comparing", disable=None):
        gains = score_table(others[: max(1, int(share * len(others)))], winners).clip(-LARGEST_GAIN, LARGEST_GAIN)
        winners = [winners[index] for index in greedy_cover(gains, kept)]
    return Mined(winners, [pair for pair, _ in pairs.most_common(_FRAGMENTS)])


def edited(passes: Passes, usual: Sequence[str], rng: np.random.Generator) -> Passes:
    at, kind = int(rng.integers(len(passes) + 1)), rng.random()
    new = (usual[int(rng.integers(len(usual)))],)
    if kind < 0.3:
        return passes[:at] + passes[at + int(rng.integers(1, 3)) :]
    if kind < 0.4:
        return tuple(name for name in passes if name not in passes[at - 1 : at])
    at = 0 if kind < 0.48 else len(passes) if kind < 0.7 else at
    return passes[:at] + new + passes[at:]


def _team_gains(evaluators: Evaluators, team: Sequence[Passes]) -> NDArray[np.float64]:
    gains = score_table(evaluators, team).clip(-_CLIP, _CLIP)
    return np.asarray(sum(gains[:, :size].max(axis=1) for size in _TEAM_SIZES))


def polish(starts: Sequence[Passes], sampler: TaskSampler, edits: int, seed: int = 0) -> list[Passes]:
    """Return edited copies of the leading `starts`, then the originals. An edit must win on fresh functions."""
    rng = np.random.default_rng([seed, 3])
    evaluators = list(draw_evaluators(sampler, rng, min(_FUNCTIONS, 4 * edits)))
    team = list(starts[: len(_SLOT_ODDS)])
    odds = _SLOT_ODDS[: len(team)] / _SLOT_ODDS[: len(team)].sum()
    counts = Counter(name for passes in starts for name in set(passes))
    usual = [name for name in catalogue.FUNCTION_PASSES for _ in range(2 + counts[name] // 6)]
    for _ in tqdm(range(edits), "polishing", disable=None):
        slot, order = int(rng.choice(len(team), p=odds)), rng.permutation(len(evaluators))
        rival = [*team[:slot], edited(team[slot], usual, rng), *team[slot + 1 :]]
        shorter = len(rival[slot]) < len(team[slot])  # and so quicker, which is worth a tie
        for count, margin in _RACE:
            drawn = [evaluators[index] for index in order[:count]]
            lead = _team_gains(drawn, rival) - _team_gains(drawn, team)
            if lead.mean() < 0 or (not shorter and lead.mean() <= margin * lead.std() / np.sqrt(len(lead))):
                break
        else:
            team = rival
    return [*team, *starts[: len(starts) - len(team)]]
