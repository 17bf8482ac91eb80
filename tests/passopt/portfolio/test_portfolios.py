import json
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from msgspec import structs

from passopt.compiler.unit import load_unit
from passopt.driver.policies import load_proposer
from passopt.errors import InputError, LimitError
from passopt.mining.evaluator import FunctionEvaluator
from passopt.objectives.size import SizeObjective
from passopt.policy.actions import ActionSet
from passopt.policy.episode import Episode
from passopt.policy.proposers import PolicyProposer
from passopt.portfolio.game import Payoffs, nash_mixture
from passopt.portfolio.portfolio import (
    MAX_MEMBERS,
    Portfolio,
    PortfolioMember,
    fit_classifier,
    load_portfolio,
    portfolio_proposer,
)
from ppo.model.initialisation import fresh_policy

ACTIONS = ActionSet(["stop", "start:reg2mem", "start:adce", "start:sink,tailcallelim"])
SOURCE = """
void put(int);
void hoisted(int *p, int n, int k) { for (int i = 0; i < n; i++) put(p[i] + k * n + (k ^ 77) * (n | 5)); }
int words(int *p, int n) { int s = 0; for (int i = 0; i < n; i++) s ^= p[i] << 3; return s; }
double reals(double x, double y) { return x * y + x / (y - 1.5) * (x + y); }
"""


def preferring(*logits, actions=ACTIONS):
    policy = fresh_policy(actions, (4,), 0)
    policy.actor[-1][1][1:] = logits
    return policy


def portfolio_of(*weighed, classifier=None):
    members = tuple(PortfolioMember(f"m{index}", weight) for index, (_, weight) in enumerate(weighed))
    return Portfolio(members, tuple(policy for policy, _ in weighed), classifier)


@pytest.fixture(scope="module")
def tasks(toolchain, pool):
    objective = SizeObjective(
        load_unit(SOURCE.encode(), ["--target=x86_64-linux-gnu"], toolchain.compiler, pool, "c"), pool
    )
    return {task.name: task for task in objective.tasks(objective.first_plan())}


def actions_taken(portfolio, task, tries=1, seed=0):
    episode, taken = Episode(task, ACTIONS, np.ones(len(ACTIONS), bool)), []
    for proposal in islice(portfolio_proposer(portfolio).proposals(episode, np.random.default_rng(seed)), tries):
        episode.record(proposal.passes, None, proposal.action)
        taken.append(proposal.action)
    return taken


def test_the_nash_mixture_is_the_one_worked_out_on_paper_and_leaves_out_a_dominated_policy():
    nash = nash_mixture([[0.9, 0.1, 1.0], [0.3, 0.5, 1.0], [0.2, 0.4, 0.9]])
    assert nash.policies == pytest.approx([0.2, 0.8, 0])
    assert nash.families == pytest.approx([0.4, 0.6, 0])
    assert nash.value == pytest.approx(0.42)


def test_a_payoff_is_the_share_of_the_best_known_gain(tasks, pool):
    good, bad = PolicyProposer(preferring(0, 0, 9)), PolicyProposer(preferring(9, 0, 0))
    payoffs = Payoffs([[FunctionEvaluator(tasks[name], pool)] for name in ("hoisted", "reals")], bad, tries=1, seed=0)
    assert (payoffs.row(good), payoffs.row(bad)) == ([1, 1], [0, 1])
    assert payoffs.against(bad, [0.25, 0.75]) == 0.75


def test_members_share_the_tries_by_weight_and_never_repeat_one(tasks):
    portfolio = portfolio_of((preferring(9, 0, 0), 3), (preferring(0, 9, 0), 1), (preferring(0, 0, 9), 0))
    firsts = Counter(actions_taken(portfolio, tasks["words"], seed=seed)[0] for seed in range(200))
    assert firsts.keys() == {1, 2} and 130 < firsts[1] < 170
    assert sorted(actions_taken(portfolio, tasks["words"], tries=3)) == [1, 2, 3]


def test_q_mixing_follows_the_likely_family_and_hedges_between_two(tasks):
    classifier = fit_classifier([[tasks["words"]], [tasks["reals"]]])
    of_words, of_reals = preferring(10, 0, 7), preferring(0, 10, 7)
    mixed = portfolio_of((of_words, 1), (of_reals, 1), classifier=classifier)
    assert [actions_taken(mixed, tasks[name]) for name in ("words", "reals")] == [[1], [2]]

    assert actions_taken(portfolio_of((of_words, 0), (of_reals, 1), classifier=classifier), tasks["words"]) == [2]
    unsure = structs.replace(classifier, kernel=tuple((0.0,) * len(row) for row in classifier.kernel), bias=(0.0, 0.0))
    assert actions_taken(replace(mixed, classifier=unsure), tasks["words"]) == [3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"members": []}, "no member"),
        ({"members": [{"name": "m0", "weight": 0}]}, "no member"),
        ({"members": [{"name": "m0", "weight": -1}]}, "weight"),
        ({"members": [{"name": "m0", "weight": float("nan")}]}, "weight"),
        ({"members": [{"name": "../members/m0", "weight": 1}]}, "not the name of a folder"),
        ({"members": [{"name": "gone", "weight": 1}]}, "no policy"),
        ({"members": [{"name": "m0", "weight": 1}, {"name": "other", "weight": 1}]}, "other actions"),
        ({"members": [{"name": "unsafe", "weight": 1}]}, "lower-atomic.*not in the catalogue"),
        ({"classifier": {"kernel": [[1.0]], "bias": [0.0]}}, "classifier"),
        ({"version": 99}, "upgrade"),
    ],
)
def test_a_portfolio_that_cannot_be_used_is_refused_with_the_cause(tmp_path, change, cause):
    portfolio_of((preferring(0, 0, 0), 1)).save(tmp_path)
    for name, start in (("other", "start:dse"), ("unsafe", "start:lower-atomic")):
        preferring(0, actions=ActionSet(["stop", start], unchecked=True)).save(tmp_path / "members" / name)
    assert load_proposer(tmp_path).actions.names == ACTIONS.names
    spec = tmp_path / "portfolio.json"
    spec.write_text(json.dumps(json.loads(spec.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        load_proposer(tmp_path)


def test_too_many_members_are_refused_before_any_is_read(tmp_path):
    members = [{"name": "gone", "weight": 1}] * (MAX_MEMBERS + 1)
    (tmp_path / "portfolio.json").write_text(json.dumps({"version": 1, "members": members}))
    with pytest.raises(LimitError, match="limit"):
        load_portfolio(tmp_path)
