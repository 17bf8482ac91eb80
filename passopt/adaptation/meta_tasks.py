"""The tasks of meta-training: each is some functions of one project, compiled for one target."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec import Struct

from passopt.adaptation.choices import Choices, gather_choices
from passopt.compiler.toolchain import Compiler
from passopt.corpus.sampling import TaskSampler
from passopt.corpus.store import Corpus, Entry
from passopt.engines.pool import EnginePool
from passopt.mining.plays import played_sizes, stock_size
from passopt.mining.probe import Probe, fresh_probes, without_giants
from passopt.policy.network import Policy
from passopt.policy.proposers import PolicyProposer
from passopt.search.budget import EFFORTS

_FOLDS = 4


class StartGains(Struct, frozen=True):
    """Over the stock passes, with the tries of fast effort, as a mean over tasks."""

    before: float
    after: float  # fine-tuning on the task's other functions


def task_probes(
    corpus: Corpus, entries: Sequence[Entry], compiler: Compiler, pool: EnginePool, functions: int, seed: int
) -> dict[tuple[str, str], list[Probe]]:
    """Up to `functions` for each project and target of `entries` that has as many."""
    by_task: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        by_task[entry.project, entry.target].append(entry)
    tasks = {}
    for key, every in by_task.items():
        found = without_giants(every)
        if sum(len(entry.functions) for entry in found) >= functions:
            sampler = TaskSampler(corpus, found, compiler, pool)
            tasks[key] = list(fresh_probes(sampler, pool, np.random.default_rng(seed), functions))
    return {key: probes for key, probes in tasks.items() if len(probes) >= 2}


def compare_starts(
    starts: Mapping[str, Policy],
    tasks: Sequence[Sequence[Probe]],
    fine_tuned: Callable[[Policy, Choices], Policy],
    pool: EnginePool,
    seed: int,
) -> dict[str, StartGains]:
    """Each function is played by a policy that was fine-tuned on the other folds of its task."""

    def size(policy: Policy, probes: Sequence[Probe]) -> int:
        return sum(played_sizes(PolicyProposer(policy), probes, pool, EFFORTS["fast"], seed))

    def gains(policy: Policy, probes: Sequence[Probe]) -> tuple[float, float]:
        choices, indices, before, after = gather_choices(policy, probes, pool, seed), np.arange(len(probes)), 0, 0
        for fold in range(min(_FOLDS, len(probes))):
            before += size(policy, probes[fold::_FOLDS])
            after += size(
                fine_tuned(policy, choices.of_functions(indices[indices % _FOLDS != fold])), probes[fold::_FOLDS]
            )
        stock = max(1, sum(map(stock_size, probes)))
        return 1 - before / stock, 1 - after / stock

    return {
        name: StartGains(*np.mean([gains(policy, probes) for probes in tasks], axis=0).tolist())
        for name, policy in starts.items()
    }
