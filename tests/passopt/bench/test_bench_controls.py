import itertools

import numpy as np
import pytest

from passopt import catalogue
from passopt.bench.controls import FOUNDERS, GeneticProposer, GreedyProposer
from passopt.bench.infer_costs import generated_source
from passopt.bench.opentuner_control import OpenTunerProposer
from passopt.compiler.unit import load_unit
from passopt.objectives.size import SizeObjective
from passopt.policy.actions import ActionSet, action_names
from passopt.policy.episode import Episode
from passopt.policy.proposers import FixedProposer
from passopt.search.options import SearchOptions

STARTS = [("reg2mem",), ("reg2mem", "adce"), ("reg2mem", "sink"), ("reg2mem", "sccp"), ("reg2mem", "bdce")]
ACTIONS = ActionSet([name for name in action_names(STARTS) if not name.startswith("start") or "reg2mem" in name])
CONTROLS = [FixedProposer, GreedyProposer, GeneticProposer, OpenTunerProposer]


@pytest.fixture(scope="module")
def unit(toolchain, pool):
    return load_unit(generated_source(2).encode(), ("-w",), toolchain.compiler, pool, "c")


@pytest.fixture(scope="module")
def tried(unit, pool):
    objective = SizeObjective(unit, pool)
    task = objective.tasks(objective.first_plan())[0]

    def run(control, tries, seed=0):
        episode, history = Episode(task, ACTIONS, ACTIONS.available(pool.info.passes)), []
        for proposal in itertools.islice(control(ACTIONS).proposals(episode, np.random.default_rng(seed)), tries):
            episode.record(proposal.passes, measured := pool.attempt(task.slice, proposal.passes), proposal.action)
            history.append((proposal.passes, measured.size))
        return history

    return run


def test_fixed_tries_the_mined_lists_in_order_and_stops(tried):
    assert [passes for passes, _ in tried(FixedProposer, 50)] == STARTS


@pytest.mark.parametrize("control", CONTROLS[1:])
def test_a_control_improves_on_poor_mined_lists_with_passes_of_the_catalogue(control, tried):
    history = tried(control, 30)
    assert history[0][0] == STARTS[0] and len(history) == 30
    assert min(size for _, size in history) < min(size for _, size in tried(FixedProposer, 50))
    assert all(catalogue.is_listed(name) for passes, _ in history for name in passes)


@pytest.mark.parametrize("control", [GeneticProposer, OpenTunerProposer])
def test_a_seed_decides_a_control_and_no_try_is_spent_twice(control, tried, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history = tried(control, 10)
    assert history == tried(control, 10) != tried(control, 10, seed=1)
    assert [passes for passes, _ in history[:FOUNDERS]] == STARTS[:FOUNDERS] and len(set(history)) == 10
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("control", CONTROLS)
def test_a_control_keeps_to_the_budget_with_the_embedded_engine(control, embedded_toolchain, embedded_pool):
    small = load_unit(generated_source(1).encode(), ("-w",), embedded_toolchain.compiler, embedded_pool, "c")
    outcome = SizeObjective(small, embedded_pool, SearchOptions(6)).search(
        control(ActionSet(action_names([("sccp",)])))
    )
    assert 0 < outcome.tries <= 6 and outcome.result.size <= small.baseline.size
