from pathlib import Path

from passopt.compiler.unit import load_unit
from passopt.objectives.size import SizeObjective
from passopt.policy.network import load_policy
from passopt.policy.proposers import PolicyProposer, RandomProposer
from passopt.search.options import SearchOptions

ROOT = Path(__file__).parents[3]
KERNELS = ROOT / "passopt/tuning/workloads/kernels"
# Written for the project, and in no split of the corpus that the policy for size was trained on.
SOURCES = [ROOT / "examples/logger.c", KERNELS / "sorting.c", KERNELS / "hash_table.c"]


def test_the_shipped_policy_saves_more_than_random_choices_do_in_as_many_tries(toolchain, pool):
    flags = ["--target=x86_64-linux-gnu", f"-I{KERNELS.parent}"]
    units, policy = [load_unit(path, flags, toolchain.compiler, pool) for path in SOURCES], load_policy()

    def saved(proposer, seed):
        results = (SizeObjective(unit, pool, SearchOptions(4, seed)).search(proposer).result for unit in units)
        return sum(unit.baseline.size - result.size for unit, result in zip(units, results, strict=True))

    by_chance = [saved(RandomProposer(policy.actions), seed) for seed in range(2)]
    assert saved(PolicyProposer(policy), 0) > 1.25 * max(by_chance) > 0
