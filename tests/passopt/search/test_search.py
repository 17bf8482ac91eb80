from dataclasses import replace
from pathlib import Path

import pytest

from passopt.cache import Cache
from passopt.engines.pool import EnginePool
from passopt.plans.plan import load_plan
from passopt.policy.actions import default_actions
from passopt.policy.proposers import RandomProposer

EXAMPLES = Path(__file__).parents[3] / "examples"
BUDGET = 6


@pytest.fixture(scope="module")
def logger(rig):
    return rig.unit(EXAMPLES / "logger.c")


@pytest.fixture(scope="module")
def outcome(rig, logger):
    return rig.search(logger, budget=BUDGET)


def test_the_result_is_never_larger_and_a_kept_baseline_has_a_reason(outcome):
    if outcome.fallback:
        assert outcome.result.content == outcome.baseline.content
    else:
        assert outcome.result.size < outcome.baseline.size


def test_the_result_prints_what_the_baseline_prints(rig, outcome):
    main = rig.unit(EXAMPLES / "logger_main.c").baseline
    expected = rig.run(outcome.baseline, main)
    assert "median=" in expected
    assert rig.run(outcome.result, main) == expected


def test_a_saved_plan_replays_to_the_same_bytes_with_no_tries(rig, logger, outcome, tmp_path):
    outcome.plan.save(tmp_path / "plan.json")
    replayed = rig.replay(logger, load_plan(tmp_path / "plan.json"))
    assert (replayed.result.content, replayed.tries, replayed.stale) == (outcome.result.content, 0, False)


def test_the_bytes_depend_on_neither_the_workers_nor_the_cache(rig, logger, outcome, tmp_path):
    cache = Cache(tmp_path / "cache")
    with EnginePool(rig.pool.library, jobs=rig.pool.jobs % 3 + 1, cache=cache) as other:
        for _ in ("cold", "warm"):
            again = replace(rig, pool=other).search(logger, budget=BUDGET)
            assert (again.result.content, again.plan, again.tries) == (
                outcome.result.content,
                outcome.plan,
                outcome.tries,
            )


def test_the_default_budget_is_spent_but_never_exceeded(outcome):
    allowed = BUDGET * len(outcome.baseline.functions)
    assert allowed / 4 < outcome.tries <= allowed


@pytest.mark.parametrize("budget", [1, 3, 20])
def test_every_compile_of_a_slice_is_counted(rig, budget, monkeypatch):
    unit = rig.unit(
        "static int clamp(int x, int n) { return x < 0 ? 0 : x > n ? n : x; }"
        "int f(int *p, int n) { int s = 0; while (n--) s += clamp(*p++, n); return s; }"
        "int g(int x, int y) { return clamp(x, 9) * clamp(y, x); }"
    )
    tried, attempt = [], rig.pool.attempt
    monkeypatch.setattr(rig.pool, "attempt", lambda *given: tried.append(given[1]) or attempt(*given))
    found = rig.search(unit, RandomProposer(default_actions()), budget=budget)
    assert 0 < len(tried) <= found.tries <= budget * len(unit.baseline.functions)


def test_a_stale_plan_is_noticed_and_does_no_harm(rig, outcome):
    edited = rig.unit((EXAMPLES / "logger.c").read_text().replace("/ 16", "/ 32"), f"-I{EXAMPLES}")
    replayed = rig.replay(edited, outcome.plan)
    assert replayed.stale
    assert replayed.result.size <= edited.baseline.size


def test_comments_and_paths_do_not_make_a_plan_stale(rig, outcome):
    moved = rig.unit("/* moved */\n\n" + (EXAMPLES / "logger.c").read_text(), f"-I{EXAMPLES}")
    assert not rig.replay(moved, outcome.plan).stale
