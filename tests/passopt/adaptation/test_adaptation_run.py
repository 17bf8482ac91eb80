from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from passopt.adaptation.choices import gather_choices
from passopt.adaptation.list_search import with_own_lists
from passopt.adaptation.run import Adapter
from passopt.adaptation.splits import Clock, Splits
from passopt.compiler.unit import load_unit
from passopt.mining.evaluator import FunctionEvaluator
from passopt.objectives.size import SizeObjective
from passopt.policy.actions import ActionSet
from passopt.policy.episode import Episode
from ppo.model.initialisation import fresh_layers, fresh_policy

# The general list puts every value into memory, which any other start beats.
ACTIONS = ActionSet(
    ["stop", "start:reg2mem", "start:reg2mem,adce", "start:instcombine<no-verify-fixpoint>,simplifycfg"]
)
LOOP = (
    "int f{n}(int *p, int k) {{ int s = {n}; for (int i = 0; i < k; i++) s += p[i] > s ? p[i] * {n} : s; return s; }}\n"
)


@pytest.fixture(scope="module")
def shard(toolchain, pool):
    def compiled(*numbers):
        source = "".join(LOOP.format(n=n) for n in numbers)
        return load_unit(source.encode(), ["--target=x86_64-linux-gnu"], toolchain.compiler, pool, "c")

    return compiled


@pytest.fixture(scope="module")
def evaluators(shard, pool):
    objective = SizeObjective(shard(3, 5), pool)
    return [FunctionEvaluator(task, pool) for task in objective.tasks(objective.first_plan())]


@pytest.fixture(scope="module")
def policy():
    fresh, rng = fresh_policy(ACTIONS, (8,), 0), np.random.default_rng(0)

    def noisy(outputs):
        layers = fresh_layers((len(fresh.features), 8, outputs), rng)
        return [tuple(rng.standard_normal(array.shape, np.float32) for array in layer) for layer in layers]

    return replace(fresh, actor=noisy(len(ACTIONS)), critic=noisy(1), mean=rng.random(len(fresh.features), np.float32))


def test_the_best_start_becomes_the_general_list_and_the_networks_follow_it(policy, evaluators, pool):
    own = with_own_lists(policy, evaluators, has_time=lambda: False, seed=0)
    assert own.actions.general == ACTIONS[3].passes

    def opinion(each):
        episode = Episode(evaluators[0].task, each.actions, np.ones(len(ACTIONS), bool))
        for start in (ACTIONS[3], ACTIONS[1]):
            episode.record(start.passes, evaluators[0].measure(start.passes))
        logits = dict(zip(each.action_names, each.scores(episode.observation()).actions, strict=True))
        return logits | {"value": float(each.value(episode.observation()))}

    leads = {ACTIONS[3].name: 3, ACTIONS[1].name: 2, ACTIONS[2].name: 1}
    favoured = {name: number + leads.get(name, 0) for name, number in opinion(policy).items()}
    assert opinion(own) == pytest.approx(favoured, rel=1e-4)


def test_a_choice_has_no_saving_for_a_start_that_was_tried(policy, evaluators, pool):
    choices = gather_choices(policy, evaluators, pool, seed=0)
    assert np.isnan(choices.gains[:3]).sum(axis=1).tolist() == [0, 1, 2]
    assert choices.gains[0].argmax() == 2 and choices.gains[0, 0] < 0


def test_what_is_learned_does_not_depend_on_the_held_back_or_the_test_functions(policy, shard, pool, monkeypatch):
    monkeypatch.setattr("passopt.levers.codegen_options.options_for", lambda architecture: ("-disable-lsr",))
    monkeypatch.setattr("passopt.adaptation.list_search._EDITS_FOR_EACH_FUNCTION", 3)
    learned, results = [], []

    def fine_tuned(given, choices):
        learned.append((given.action_names, given.defaults, choices.inputs.tobytes(), choices.gains.tobytes()))
        return given

    with ThreadPoolExecutor(1) as threads:
        for splits in (Splits([shard(3, 5)], [shard(7)], []), Splits([shard(3, 5)], [shard(9, 11)], [shard(13)])):
            adapter = Adapter(pool, threads, Clock(1e6, pool), fine_tuned, say=print)
            results.append(adapter.adapt(policy, [policy], splits))
    assert learned[0] == learned[1]
    assert results[0].test is None and results[1].test.functions == 1 and results[1].held_back.functions == 2
