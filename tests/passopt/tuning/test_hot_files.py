"""The choices for whole files, and the episodes in which their advisor learns them."""

import platform
from dataclasses import dataclass
from dataclasses import replace as with_fields

import numpy as np
import pytest
from msgspec.structs import replace

from passopt.levers.codegen_options import BRANCHING, WHOLE_CONDITIONS
from passopt.objectives.speed import SpeedObjective
from passopt.plans.speed_pipelines import COMPILERS_OWN, SECOND_ROUND, STOCK
from passopt.policy.actions import ActionSet, default_actions
from passopt.policy.advice import ADVISOR_FEATURES, LEAVE, TRY, only_tried
from passopt.policy.file_choices import FILE_CHOICES, FileChoice
from passopt.policy.proposers import RandomProposer
from passopt.search.options import SearchOptions
from passopt.tuning.consultation import FileConsultation
from passopt.tuning.evaluator import CandidateBudget
from passopt.tuning.hot_files import FileSearch, HotFiles, savings
from passopt.tuning.hot_functions import HotFunctions, tune_functions
from passopt.tuning.program import ELSEWHERE, FunctionId
from passopt.tuning.workload import Workload

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="block counts are for x86-64")

# `mix` is too large for -O3 to inline, though its hot path is short. `cold` runs once.
STEPS = "".join(f"x = x * {2 * n + 3} ^ x >> {n % 13 + 1}; sink = x;" for n in range(60))
CALLS = f"""
volatile unsigned sink;
unsigned mix(unsigned x, int rare) {{ if (rare) {{ {STEPS} }} return x * 5 + 1; }}
__attribute__((noinline)) unsigned hot(const volatile int *rare, long turns) {{
    unsigned x = 1;
    while (turns--) x = mix(x, *rare);
    return x;
}}
int cold(int a) {{ if (a > 0) {{ sink = 1; sink = a; }} else sink = 2; return mix(a, a > 9); }}
"""
MAIN = """
#include <stdio.h>
unsigned hot(const volatile int *, long); int cold(int);
extern volatile unsigned sink;
__attribute__((noinline)) void both(int x, int y) { if ((x == 7) & (y > 3)) sink = 1, sink = 2; }
int main(int count, char **words) {
    int rare = 0;
    static volatile int a[64], b[64];
    for (long at = 0; at < 2000000; at++) both(a[at & 63] + 7, b[at & 63] + 4);
    printf("%u %d\\n", hot(&rare, 3000000), cold(-count));
}
"""


@pytest.fixture(scope="module")
def files(open_evaluator, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, text in (("calls.c", CALLS), ("main.c", MAIN)):
        (folder / name).write_text(text)
    workload = Workload(name="calls", sources=(folder / "calls.c", folder / "main.c"), run=("{exe}",))
    return HotFiles(open_evaluator(workload, "blocks"))


@dataclass(frozen=True)
class Preferring(RandomProposer):
    """Expects the same of `wanted` on every file, and nothing of any other choice."""

    wanted: FileChoice

    def advise(self, question, rng):
        return only_tried(question.observe()[:, FILE_CHOICES.index(self.wanted) - len(FILE_CHOICES)])


def test_a_file_that_saves_pays_for_a_rise_anywhere_else():
    before = {FunctionId(0, "f"): 30, FunctionId(0, "g"): 20, FunctionId(1, "f"): 40, ELSEWHERE: 10}
    after = {FunctionId(0, "f"): 40, FunctionId(1, "f"): 44, ELSEWHERE: 12}
    assert savings(after, before, [0, 1]) == pytest.approx({0: 0.08, 1: -0.04})
    assert savings(after, before, [0]) == pytest.approx({0: 0.04})


def test_the_second_round_inlines_a_hot_callee_and_leaves_cold_code_exactly_the_compilers(files):
    file, plan = files.evaluator.files[0], files.first_plan(0, SECOND_ROUND, counted=True)
    own, (kept, built) = files.first_plan(0), file.checked(plan)
    assert kept == plan
    assert "mix" in file.staged(own).functions["hot"].calls
    assert "mix" not in file.staged(plan).functions["hot"].calls
    assert file.staged(plan).functions["cold"].digest == file.staged(own).functions["cold"].digest
    assert built.functions["cold"] == file.unit.baseline.functions["cold"]
    assert SpeedObjective(file.unit, file.pool).replay(plan).result.content == built.content
    excluding = SpeedObjective(file.unit, file.pool, SearchOptions(excluded="mix".__eq__))
    assert "excluded" in excluding.replay(plan.with_early(backend=())).fallback


def test_branch_counts_split_no_condition_on_a_possible_secret(files):
    file, plan = files.evaluator.files[1], files.first_plan(1, COMPILERS_OWN, counted=True)
    assert "both" not in file.checked(plan)[0].early.stock
    splitting = plan.with_early(backend=tuple(set(plan.early.backend) - {WHOLE_CONDITIONS}))
    assert "both" in file.checked(splitting)[0].early.stock
    assert not BRANCHING & {choice.value for choice in files.choices(1, plan)}


def test_bisect_can_take_late_counts_out_of_a_plan(files):
    file, plan = files.evaluator.files[0], files.first_plan(0, SECOND_ROUND, counted=True)
    lever = next(lever for lever in file.levers if lever.name == "counts")
    without = lever.keeping(plan, [])
    assert lever.decisions(plan, ()) and not lever.decisions(without, ()) and not without.profile
    assert "mix" in file.staged(without).functions["hot"].calls


def test_one_candidate_tries_the_advised_choice_on_each_file_and_only_the_file_that_gains_keeps_it(files):
    start = files.evaluator.keep({index: files.first_plan(index) for index in (0, 1)})
    proposer, budget = Preferring(default_actions("speed"), FileChoice("threshold", "3000")), CandidateBudget(1)
    again = files.evaluator.keep({index: files.first_plan(index, SECOND_ROUND) for index in start.plans})
    best = FileSearch(files, again, proposer, 0, restaging=False).run(budget)
    assert budget.spent == 1
    assert best.plans == {0: replace(again.plans[0], inline_threshold=3000), 1: again.plans[1]}


def test_with_no_branch_counts_no_choice_brings_any(files):
    bare = HotFiles(files.evaluator, count_branches=False)
    plan = bare.first_plan(0)
    assert not any(bare.applied(0, plan, choice).profile for choice in bare.choices(0, plan))


def test_the_advisor_pays_only_for_what_it_has_measured(files):
    episode, answered = FileConsultation(files, np.random.default_rng(0)), 0
    while episode.names:
        rows, advice = episode.observations, [TRY, *[LEAVE] * (len(episode.names) - 1)]
        assert rows.shape == (len(advice), len(ADVISOR_FEATURES["file"])) and np.isfinite(rows).all()
        first, *others = episode.answer(advice)
        answered += 1
        assert first and not any(others)
    assert episode.tries == answered > 1


def test_an_edit_that_saves_time_and_fails_a_check_is_not_kept(open_evaluator, tmp_path):
    (source := tmp_path / "again.c").write_text("""#include <stdio.h>
        volatile unsigned in[64];
        __attribute__((noinline)) unsigned scan(long turns) {
            unsigned sum = 0;
            for (long at = 0; at < turns; at++) sum += in[at & 63];
            return sum;
        }
        int main(void) { printf("%u\\n", scan(2000000)); }""")
    evaluator = open_evaluator(Workload(name="again", sources=(source,), run=("{exe}",)), "blocks")
    file, actions = evaluator.files[0], ActionSet(["stop", f"start:{','.join(STOCK)}", "append:-unroll-count=8"])
    start, kept = evaluator.keep({0: file.first_plan("light")}), []
    for rules in (file.checker.rules, with_fields(file.checker.rules, excluded=frozenset({"scan"}))):
        file.checker.rules = rules
        tune_functions(hot := HotFunctions(evaluator, start, actions), RandomProposer(actions), CandidateBudget(2), 0)
        kept.append(hot.plans()[0].options)
    assert kept == [{"scan": ("-unroll-count=8",)}, {}]
