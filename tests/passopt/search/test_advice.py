"""Whatever the advisors say, a search keeps its promises. They are made by hand here, so no training bears on it."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from passopt.bench.infer_costs import generated_source
from passopt.cache import Cache
from passopt.catalogue import INSTCOMBINE
from passopt.checks.checker import Checker
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure
from passopt.objectives.size import SizeObjective
from passopt.policy.actions import default_actions
from passopt.policy.advice import ADVICE, ADVISOR_FEATURES, advice_from, only_tried, reward
from passopt.policy.network import Policy, load_policy
from passopt.policy.proposers import FixedProposer, PolicyProposer, Proposal, RandomProposer
from passopt.search.budget import Budget
from passopt.search.function_search import open_searches, search_functions
from passopt.search.inlining_search import InliningSearch

X86 = "--target=x86_64-linux-gnu"
BUDGET = 8
LOGITS = {"leave": (0, -30, -30), "try": (0, 20, -30), "take": (0, 0, 20)}
SOURCE = """unsigned report(unsigned *, unsigned);
static unsigned low(unsigned x) { return x < 9 ? x : 9; }
static unsigned mix(unsigned *p, unsigned n, int deep) {
    unsigned sum = low(*p);
    if (deep) for (unsigned i = 0; i < n; i++) sum += report(p + i, sum) * low(p[i]) ^ sum >> 3;
    return sum + report(p, n);
}
unsigned first(unsigned *p, unsigned n) { return mix(p, n, 0) + mix(p + 1, low(n), 0); }
unsigned second(unsigned *p, unsigned n) { return n ? mix(p, n, n & 1) * second(p + 1, n - 1) + low(n) : 1; }
"""
MAIN = """int printf(const char *, ...); unsigned first(unsigned *, unsigned), second(unsigned *, unsigned);
unsigned report(unsigned *p, unsigned n) { return printf("%u %u,", *p, n); }
int main(void) { unsigned p[] = {3, 14, 1, 5, 92, 6, 5}; report(p, first(p, 4) + second(p, 3)); }"""
GREETING = 'int printf(const char *, ...); void greet(void) { printf("hello\\n"); }'


def advised(advice):
    """The shipped lists, with advisors that give every candidate the same advice."""

    def advisor(name):
        zero, bias = np.zeros(1, np.float32), np.array(LOGITS[advice], np.float32)
        actor, critic = [(np.zeros((1, len(ADVICE)), np.float32), bias)], [(zero[:, None], zero)]
        return Policy(ADVISOR_FEATURES[name][:1], ADVICE, zero, zero + 1, actor, critic, name)

    return PolicyProposer(load_policy().with_advisors(*map(advisor, ("function", "inlining", "unit"))))


@pytest.fixture(scope="module")
def unit(system_rig):
    return system_rig.unit(SOURCE)


@pytest.fixture(scope="module", params=LOGITS)
def searched(request, system_rig, unit):
    return advised(request.param), system_rig.search(unit, advised(request.param), budget=BUDGET)


def test_any_advice_gives_a_checked_object_within_the_budget_that_replays_and_prints_the_same(
    system_rig, unit, searched
):
    rig, (_, outcome) = system_rig, searched
    assert outcome.tries <= BUDGET * len(unit.baseline.functions) and outcome.result.size <= unit.baseline.size
    assert Checker(unit.baseline, SizeObjective(unit, rig.pool).rules).flaws(outcome.result) == []
    assert rig.replay(unit, outcome.plan).result.content == outcome.result.content
    main = rig.unit(MAIN).baseline
    assert rig.run(outcome.result, main) == rig.run(unit.baseline, main)


@pytest.mark.parametrize("searched", ["try"], indirect=True)
def test_advised_bytes_depend_on_neither_the_workers_nor_the_cache(system_rig, unit, searched, tmp_path):
    proposer, outcome = searched
    with EnginePool(system_rig.pool.library, jobs=system_rig.pool.jobs % 3 + 1, cache=Cache(tmp_path)) as other:
        for _ in ("cold", "warm"):
            again = replace(system_rig, pool=other).search(unit, proposer, budget=BUDGET)
            assert (again.plan, again.tries) == (outcome.plan, outcome.tries)


@pytest.mark.parametrize("advice", LOGITS)
def test_inlining_that_is_taken_costs_no_try_and_what_is_tried_is_counted(system_rig, unit, advice, monkeypatch):
    compiled, attempt = [], system_rig.pool.attempt
    monkeypatch.setattr(system_rig.pool, "attempt", lambda *given: compiled.append(given) or attempt(*given))
    objective, budget, plan = SizeObjective(unit, system_rig.pool), Budget(100), system_rig.plan()
    search = InliningSearch(objective.evaluator(budget), plan, ())
    search.run(advised(advice), 9, 0.5, 2, "", np.random.default_rng(0))
    assert len(compiled) == budget.spent <= 9 and bool(compiled) == (advice == "try")
    assert advice == "try" or bool(search.plan.early.sites) == bool(search.plan.early.inlining) == (advice == "take")


@pytest.mark.parametrize("lever", ["site", "frame"])
def test_an_ablation_leaves_its_lever_alone(system_rig, lever, monkeypatch):
    parts, build = set(), SizeObjective.build  # a repair may take decisions back, so every build is watched
    monkeypatch.setattr(
        SizeObjective, "build", lambda own, plan: parts.update(d.part for d in own.decisions(plan)) or build(own, plan)
    )
    system_rig.search(system_rig.unit(SOURCE, X86), advised("take"), budget=4, without=lever)
    assert parts & {"site", "frame"} == {"site", "frame"} - {lever}


def test_a_search_goes_on_when_llvms_advisor_runs_out_of_time(system_rig, monkeypatch):
    def too_slow(_):
        raise CompileFailure("timeout", "LLVM ran past its limit")

    monkeypatch.setattr(system_rig.pool, "call_sites", too_slow)
    outcome = system_rig.search(system_rig.unit(SOURCE), advised("try"), budget=2)
    assert outcome.timeouts and outcome.tries and not outcome.unable


def test_a_search_with_far_more_tries_than_choices_ends(system_rig):
    unit = system_rig.unit("int twice(int x) { return 2 * x; }", X86)
    outcome = system_rig.search(unit, FixedProposer(default_actions()), budget=100_000, without="backend")
    assert 0 < outcome.tries < 30


@dataclass(frozen=True)
class Listener(RandomProposer):
    """Proposes its lists, notes the size that it is told of each, and wants a switch tried after every one."""

    lists: tuple = ()
    heard: list = field(default_factory=list)

    def proposals(self, episode, rng):
        for passes in self.lists:
            yield Proposal(passes, 1e-6)
            self.heard.append(episode.last and episode.last.digest)

    def advise(self, question, rng):
        return only_tried([1e9 if each < 1e-3 else 1e6 for each in question.usual])


def test_a_proposer_hears_how_its_own_list_did_though_switches_were_tried_since(system_rig):
    objective = SizeObjective(system_rig.unit(generated_source(1), X86, "-w"), system_rig.pool)
    stock = objective.stock_passes
    plan, listener = system_rig.plan(), Listener(default_actions(), (stock, (*stock, "adce"), stock))
    search_functions(objective.evaluator(budget := Budget(40, mean_work=1000)), plan, listener, 40, 0, {})
    digest = system_rig.pool.look(objective.tasks(plan)[0].slice, stock).digest
    assert budget.spent > 2 and listener.heard == [digest] * 3


def test_a_list_that_calls_a_function_which_the_baseline_does_not_is_refused(system_rig):
    unit = system_rig.unit(GREETING)
    # With this flag the compiler's own passes do not turn printf into puts.
    objective = SizeObjective(
        replace(unit, baseline=system_rig.unit(GREETING, "-fno-builtin").baseline), system_rig.pool
    )
    plan = system_rig.plan().with_early(prepare="function(sroa)", pipeline="")
    (search,) = open_searches(objective.evaluator(Budget(9)), plan, FixedProposer(default_actions()), 0)
    search.saw(proposals := [Proposal((INSTCOMBINE,), 1)], search.look(proposals))
    measurement = search.measure(search.reference)
    assert measurement.symbols == ("puts",) and not search.record(search.reference, measurement)


def test_the_logits_that_training_aims_at_read_back_as_the_bytes_saved():
    for saved in (-8.0, 0.0, 5.0, 20.0):
        logits = np.array([[reward(advice, saved, 10) for advice in range(len(ADVICE))]]) / 0.1
        (tried,), (taken,) = advice_from(logits, 10)
        assert (tried, taken) == (pytest.approx(max(0, saved), abs=0.15), pytest.approx(saved))
