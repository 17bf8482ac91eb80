"""What a proposer makes of single functions in a few tries each, away from their files."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from passopt.engines.pool import EnginePool
from passopt.mining.probe import Probe
from passopt.policy.episode import Episode
from passopt.policy.proposers import Proposer


def stock_size(probe: Probe) -> int:
    stock = probe.measure(probe.task.stock)
    return stock.size if stock else 0


def played_sizes(proposer: Proposer, probes: Sequence[Probe], pool: EnginePool, tries: int, seed: int) -> list[int]:
    """For each function, the smallest of its tries and the stock passes."""
    available = proposer.actions.available(pool.info.passes)

    def play(index: int) -> int:
        probe = probes[index]
        episode = Episode(probe.task, proposer.actions, available)
        if probe.task.optimised:
            episode.record((), probe.measure(()))
        for proposal in islice(proposer.proposals(episode, np.random.default_rng([seed, index])), tries):
            episode.record(proposal.passes, probe.measure(proposal.passes), proposal.action)
        return min(stock_size(probe), episode.current.size) if episode.current else stock_size(probe)

    return list(pool.threads.map(play, range(len(probes))))
