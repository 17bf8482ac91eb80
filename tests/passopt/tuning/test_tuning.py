import platform
from dataclasses import replace

import pytest

from passopt.plans import speed_pipelines
from passopt.policy.actions import ActionSet, default_actions
from passopt.policy.proposers import RandomProposer
from passopt.tuning.evaluator import CandidateBudget, TunedBuild, total
from passopt.tuning.hot_files import HotFiles
from passopt.tuning.hot_functions import HotFunctions, tune_functions
from passopt.tuning.program import ELSEWHERE, FunctionId, plain_program
from passopt.tuning.savings import charged, lasting
from passopt.tuning.tuning import confirm_best, finalists, speedup_over
from passopt.tuning.workload import Workload

SCAN, ADD = FunctionId(0, "scan"), FunctionId(0, "add")
STOCK = ",".join(speed_pipelines.STOCK)
counts_blocks = pytest.mark.skipif(platform.machine() != "x86_64", reason="block counts are for x86-64")


def test_cost_moved_to_another_function_earns_nothing():
    before = {SCAN: 500, ADD: 300, ELSEWHERE: 200}
    assert charged({SCAN: 400, ADD: 300, ELSEWHERE: 300}, before, [SCAN]) == {SCAN: 500}
    assert charged({SCAN: 400, ADD: 360, ELSEWHERE: 200}, before, [SCAN]) == {SCAN: 460}
    assert charged({SCAN: 410, ADD: 270, ELSEWHERE: 240}, before, [SCAN, ADD]) == {SCAN: 440, ADD: 280}
    assert charged({SCAN: 520, ADD: 300, ELSEWHERE: 100}, before, [SCAN]) == {SCAN: 520}


def test_a_saving_is_kept_only_if_fresh_runs_bear_it_out_and_the_first_run_is_not_in_its_figure():
    runs = iter([{SCAN: 0.02, ADD: 0.01}, {SCAN: 0.0, ADD: -0.01}, *[{SCAN: 0.01, ADD: 0.5}] * 3])
    assert lasting({SCAN: 0.2, ADD: 0.2, ELSEWHERE: 0.001}, lambda _: next(runs)) == pytest.approx({SCAN: 0.01})
    assert lasting({SCAN: 0.001}, lambda _: next(runs)) == {}  # no run is left, and none is needed


@pytest.fixture(scope="module")
def counted(open_evaluator, two_loops):
    return open_evaluator(two_loops, "blocks")


@counts_blocks
def test_each_function_keeps_the_edit_that_helped_it_and_not_the_one_that_hurt(counted):
    actions = ActionSet(["stop", f"start:{STOCK}", "append:-unroll-count=8", "append:-unroll-runtime=false"])
    hot = HotFunctions(counted, counted.keep({0: counted.files[0].first_plan("light")}), actions)
    tune_functions(hot, RandomProposer(actions), CandidateBudget(4), seed=0)
    assert hot.plans()[0].options["scan"] == ("-unroll-count=8",)
    assert hot.costs[SCAN] < hot.first_costs[SCAN]
    assert speedup_over(counted, counted.keep(hot.plans()).program, counted.baseline, 1) == pytest.approx(
        hot.speedup, 1e-3
    )


@counts_blocks
def test_a_search_builds_no_more_candidates_than_its_budget(counted, monkeypatch):
    built, program = set(), counted.program
    monkeypatch.setattr(counted, "program", lambda plans, **how: built.add(repr(plans)) or program(plans, **how))
    budget = CandidateBudget(7)
    finalists(HotFiles(counted), RandomProposer(default_actions("speed")), budget, seed=0)
    assert 4 < len(built) <= budget.spent == 7


@counts_blocks
def test_a_cheaper_candidate_with_wrong_output_is_never_kept(counted, monkeypatch):
    actions = ActionSet(["stop", f"start:{STOCK}", "append:-unroll-count=8"])
    hot = HotFunctions(counted, counted.keep({0: counted.files[0].first_plan("light")}), actions)
    monkeypatch.setattr(counted.runner, "_command", ("{exe}", "1000"))
    failures = counted.failures["wrong output"]
    tune_functions(hot, RandomProposer(actions), CandidateBudget(2), seed=0)
    assert counted.failures["wrong output"] > failures
    assert not hot.plans()[0].options


def test_a_wrong_finalist_is_never_the_winner(open_evaluator, two_loops, toolchain):
    evaluator = open_evaluator(two_loops)
    with plain_program(two_loops, toolchain.compiler, ["-ffast-math"]) as reordered:
        assert confirm_best(evaluator, [TunedBuild({}, reordered)]) is None
    assert evaluator.failures == {"wrong output": 1}


def test_the_wall_clock_tells_static_functions_apart_and_charges_the_library_to_its_caller(open_evaluator, tmp_path):
    spin = "static __attribute__((noinline)) void spin(void) { for (volatile int n = 0; n < 20000000; n++); }\n"
    (tmp_path / "a.c").write_text(f"""#include <string.h>
        {spin} void other(void); char bytes[1 << 16];
        __attribute__((noinline)) void fill(void) {{
            for (int n = 0; n < 20000; n++) {{ memset(bytes, n, sizeof bytes); __asm__ volatile("" ::: "memory"); }}
        }}
        int main(void) {{ spin(); other(); fill(); }}""")
    (tmp_path / "b.c").write_text(f"{spin} void other(void) {{ spin(); }}")
    workload = Workload(name="two", sources=(tmp_path / "a.c", tmp_path / "b.c"), run=("sh", "-c", "'{exe}'; true"))
    profile = open_evaluator(workload).baseline_profile
    assert profile.keys() >= {FunctionId(0, "spin"), FunctionId(1, "spin"), FunctionId(0, "fill")}
    assert profile.get(ELSEWHERE, 0) < profile[FunctionId(0, "fill")]


def test_a_program_that_sleeps_and_has_threads_is_profiled_undisturbed(open_evaluator, two_loops, tmp_path):
    (source := tmp_path / "threads.c").write_text("""#include <pthread.h>
        #include <unistd.h>
        void *work(void *unused) { for (volatile int n = 0; n < 100000000; n++); return 0; }
        int main(void) { pthread_t one; pthread_create(&one, 0, work, 0); pthread_join(one, 0);
            return usleep(30000); }""")
    profile = open_evaluator(replace(two_loops, sources=(source,), flags=("-pthread",))).baseline_profile
    assert total(profile) > 0
    assert ELSEWHERE not in profile or len(profile) > 1


def test_time_goes_to_the_function_that_overrides_a_weak_one_and_to_a_forked_child(open_evaluator, two_loops, tmp_path):
    (tmp_path / "a.c").write_text("""#include <stdio.h>
        #include <sys/wait.h>
        #include <unistd.h>
        __attribute__((weak)) void hook(void) {}
        int main(void) { if (fork()) wait(0), puts("done"); else hook(); }""")
    (tmp_path / "b.c").write_text("void hook(void) { for (volatile int n = 0; n < 100000000; n++); }")
    assert (
        FunctionId(1, "hook")
        in open_evaluator(two_loops, sources=(tmp_path / "a.c", tmp_path / "b.c")).baseline_profile
    )
