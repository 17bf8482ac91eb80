"""The search methods that the policy is compared with. They learn nothing, and have its loop, levers and tries."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from passopt.cache import cache_key
from passopt.catalogue import Passes
from passopt.policy.actions import MAX_PASSES
from passopt.policy.advice import ADVISOR_FEATURES
from passopt.policy.episode import Episode
from passopt.policy.network import NETWORKS, Policy
from passopt.policy.proposers import (
    FixedProposer,
    PolicyProposer,
    Proposal,
    Proposer,
    RandomProposer,
    fading_priority,
    open_masks,
)

FOUNDERS = 4  # of the mined lists, that a population begins with

_GREEDY_ORDER = ("drop", "append", "prepend", "insert", "start")  # leaving a pass out gains most often
_POPULATION = 8
_IMMIGRATION, _CROSSOVER, _DROPPING = 0.3, 0.5, 0.5  # chances
_BREEDINGS_BEFORE_GIVING_UP = 100


def open_actions(episode: Episode, *kinds: str) -> list[int]:
    return [action for action in np.flatnonzero(episode.mask()).tolist() if episode.actions[action].kind in kinds]


def proposal_of(episode: Episode, action: int) -> Proposal:
    return Proposal(episode.candidate(action), fading_priority(episode), action)


def last_size(episode: Episode) -> float:
    return episode.last.size if episode.last else math.inf


def founding(episode: Episode, sizes: dict[Passes, float]) -> Iterator[Proposal]:
    """Propose the first mined lists. Note their sizes in `sizes`, with that of any list measured before."""
    if episode.current:
        sizes[episode.passes] = episode.current.size
    for action in open_actions(episode, "start")[: FOUNDERS - len(sizes)]:
        yield (proposal := proposal_of(episode, action))
        sizes[proposal.passes] = last_size(episode)


@dataclass(frozen=True)
class GreedyProposer(RandomProposer):
    """Starts from the general list, goes round all edits in a fixed order, and keeps each that helps."""

    def proposals(self, episode: Episode, rng: np.random.Generator) -> Iterator[Proposal]:
        if not episode.current:
            yield from (proposal_of(episode, action) for action in open_actions(episode, "start")[:1])
        kinds = [action.kind for action in self.actions.actions]
        order = np.array([index for wanted in _GREEDY_ORDER for index, kind in enumerate(kinds) if kind == wanted])
        for mask in open_masks(episode):
            order = np.roll(order, -1 - int(np.argmax(mask[order])))  # after a gain it goes on, not back
            yield proposal_of(episode, int(order[-1]))


@dataclass(frozen=True)
class GeneticProposer(RandomProposer):
    """Breeds a steady-state population of lists. It starts with some mined lists, and the others join over time."""

    def proposals(self, episode: Episode, rng: np.random.Generator) -> Iterator[Proposal]:
        genes = [self.actions[action].passes for action in open_actions(episode, "append")]
        sizes: dict[Passes, float] = {}
        yield from founding(episode, sizes)
        while genes and sizes:
            immigrants = open_actions(episode, "start")
            if immigrants and rng.random() < _IMMIGRATION:
                proposal = proposal_of(episode, immigrants[0])
            else:
                population = sorted(reversed(sizes), key=sizes.__getitem__)[:_POPULATION]  # the younger wins a tie
                children = (_child(population, genes, rng) for _ in range(_BREEDINGS_BEFORE_GIVING_UP))
                if (child := next((child for child in children if child not in sizes), None)) is None:
                    return
                proposal = Proposal(child, fading_priority(episode))
            yield proposal
            sizes[proposal.passes] = last_size(episode)


def _child(population: Sequence[Passes], genes: Sequence[Passes], rng: np.random.Generator) -> Passes:
    """Breed a list. `population` is sorted by size, so the lower of two places wins a tournament."""
    child, other = (population[int(rng.integers(len(population), size=2).min())] for _ in range(2))
    if rng.random() < _CROSSOVER:
        cut = rng.random()
        child = child[: round(cut * len(child))] + other[round(cut * len(other)) :]
    for _ in range(rng.geometric(0.5)):
        if child and rng.random() < _DROPPING:
            at = rng.integers(len(child))
            child = child[:at] + child[at + 1 :]
        else:
            at = rng.integers(len(child) + 1)
            child = child[:at] + genes[int(rng.integers(len(genes)))] + child[at:]
    return child[:MAX_PASSES]


_CONTROLS = {"random": RandomProposer, "greedy": GreedyProposer, "genetic": GeneticProposer, "fixed": FixedProposer}


def proposer_for(method: str, policy: Policy) -> Proposer:
    if method == "policy":
        return PolicyProposer(policy)
    if method == "opentuner":
        from passopt.bench.opentuner_control import OpenTunerProposer  # an optional package

        return OpenTunerProposer(policy.actions)
    return _CONTROLS[method](policy.actions)


def method_identity(method: str, policy: Policy) -> str:
    """Return a hash of what `method` uses. A control uses no weights, so its results outlive a change of them."""
    parts = [policy, *filter(None, map(policy.advisor, ADVISOR_FEATURES))]
    layers = [layer for part in parts for network in NETWORKS for layer in getattr(part, network)]
    layers += [(part.mean, part.deviation) for part in parts]
    weights = [array.tobytes() for layer in layers for array in layer] if method == "policy" else []
    return cache_key(policy.action_names, weights, *filter(None, [policy.defaults])).hex()[:12]
