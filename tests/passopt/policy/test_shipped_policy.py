from itertools import islice
from pathlib import Path

import numpy as np

from passopt.compiler.unit import load_unit
from passopt.objectives.size import SizeObjective
from passopt.policy.episode import Episode
from passopt.policy.network import load_policy
from passopt.policy.proposers import PolicyProposer, RandomProposer

ROOT = Path(__file__).parents[3]
KERNELS = ROOT / "passopt/tuning/workloads/kernels"
# Written for the project, and in no split of the corpus that the policy for size was trained on.
SOURCES = [ROOT / "examples/logger.c", KERNELS / "sorting.c", KERNELS / "hash_table.c"]
TRIES = 2


def test_the_shipped_policys_lists_save_more_than_random_ones_do_in_as_many_tries(toolchain, pool):
    flags, policy, tasks = ["--target=x86_64-linux-gnu", f"-I{KERNELS.parent}"], load_policy(), []
    for path in SOURCES:
        objective = SizeObjective(load_unit(path, flags, toolchain.compiler, pool), pool)
        tasks += objective.tasks(objective.first_plan())
    stock = [pool.attempt(task.slice, task.stock) for task in tasks]

    def saved(proposer, seed):
        rng, total = np.random.default_rng(seed), 0
        for task, start in zip(tasks, stock, strict=True):
            episode = Episode(task, policy.actions, policy.actions.available(pool.info.passes))
            episode.record(task.stock, start)
            for proposal in islice(proposer.proposals(episode, rng), TRIES):
                episode.record(proposal.passes, pool.attempt(task.slice, proposal.passes), proposal.action)
            total += start.size - (episode.current or start).size
        return total

    by_chance = [saved(RandomProposer(policy.actions), seed) for seed in range(2)]
    assert saved(PolicyProposer(policy), 0) > 3 * max(by_chance) > 0
