"""Improving the leading lists as a team. An edit stays if it helps across many functions, not just one."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from passopt import catalogue
from passopt.catalogue import Passes
from passopt.corpus.sampling import TaskSampler
from passopt.engines.pool import EnginePool
from passopt.mining.probe import Probe, fresh_probes

_SLOT_ODDS = np.array([6, 4, 3, 2, 2, 2]) / 19
_TEAM_SIZES = (1, 2, 4, 6)  # a function gets few tries or several, and the team should suit both
_RACE = ((24, 0.0), (72, 0.6), (240, 1.3))  # functions so far, and standard errors that an edit must be ahead by
_FUNCTIONS = 480
_CLIP = 0.1


def edited(passes: Passes, usual: Sequence[str], rng: np.random.Generator) -> Passes:
    at, kind = int(rng.integers(len(passes) + 1)), rng.random()
    new = (usual[int(rng.integers(len(usual)))],)
    if kind < 0.3:
        return passes[:at] + passes[at + int(rng.integers(1, 3)) :]
    if kind < 0.4:
        return tuple(name for name in passes if name not in passes[at - 1 : at])
    at = 0 if kind < 0.48 else len(passes) if kind < 0.7 else at
    return passes[:at] + new + passes[at:]


def _team_gains(probes: Sequence[Probe], team: Sequence[Passes], pool: EnginePool) -> NDArray[np.float64]:
    gains = np.clip(
        list(pool.threads.map(lambda probe: [probe.gain(passes) for passes in team], probes)), -_CLIP, _CLIP
    )
    return np.asarray(sum(gains[:, :size].max(axis=1) for size in _TEAM_SIZES))


def polish(starts: Sequence[Passes], sampler: TaskSampler, pool: EnginePool, edits: int, seed: int = 0) -> list[Passes]:
    """The improved team, then the leading `starts`. Each edit races on a fresh draw of functions."""
    rng = np.random.default_rng([seed, 3])
    probes = list(fresh_probes(sampler, pool, rng, min(_FUNCTIONS, 4 * edits)))
    team = list(starts[: len(_SLOT_ODDS)])
    odds = _SLOT_ODDS[: len(team)] / _SLOT_ODDS[: len(team)].sum()
    counts = Counter(name for passes in starts for name in set(passes))
    usual = [name for name in catalogue.FUNCTION_PASSES for _ in range(2 + counts[name] // 6)]
    for _ in tqdm(range(edits), "polishing", disable=None):
        slot, order = int(rng.choice(len(team), p=odds)), rng.permutation(len(probes))
        rival = [*team[:slot], edited(team[slot], usual, rng), *team[slot + 1 :]]
        shorter = len(rival[slot]) < len(team[slot])  # and so quicker, which is worth a tie
        for count, margin in _RACE:
            drawn = [probes[index] for index in order[:count]]
            lead = _team_gains(drawn, rival, pool) - _team_gains(drawn, team, pool)
            if lead.mean() < 0 or (not shorter and lead.mean() <= margin * lead.std() / np.sqrt(len(lead))):
                break
        else:
            team = rival
    return [*team, *starts[: len(starts) - len(team)]]
