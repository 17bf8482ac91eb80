from dataclasses import replace

import pytest

from passopt.tuning.confirmation import PairedTiming, RunTimings
from passopt.tuning.evaluator import TunedBuild, total
from passopt.tuning.program import FunctionId, plain_program
from passopt.tuning.tuning import judged, reason_against

FASTER, UNSURE, SLOWER = (PairedTiming(mean, (mean - 0.05, mean + 0.05), 10) for mean in (1.2, 0.99, 0.9))
TWO_PATHS = """
#include <stdio.h>
#include <stdlib.h>
__attribute__((noinline)) void up(int turns) { for (volatile int n = 0; n < turns; n++); }
__attribute__((noinline)) void down(int turns) { for (volatile int n = turns; n < 0; n++); }
int main(int count, char **words) {
    int turns = atoi(words[1]);
    turns > 0 ? up(turns) : down(turns);
    printf("%d\\n", turns ? 1 : ANSWER);
}
"""


@pytest.mark.parametrize(
    ("second", "holdout", "reason"),
    [(UNSURE, UNSURE, None), (SLOWER, FASTER, "slower on second"), (FASTER, SLOWER, "slower on held")],
)
def test_a_candidate_that_is_confirmed_slower_on_any_input_is_not_kept(second, holdout, reason):
    runs = RunTimings(FASTER, {"first": FASTER, "second": second})
    assert reason_against(runs, RunTimings(holdout, {"held": holdout})) == (
        reason and f"the best candidate is {reason}"
    )


@pytest.fixture(scope="module")
def evaluator(open_evaluator, two_loops, tmp_path_factory):
    (source := tmp_path_factory.mktemp("paths") / "paths.c").write_text(TWO_PATHS)
    runs = {"run": ("{exe}", "2000000"), "more_runs": (("{exe}", "-16000000"),), "holdouts": (("{exe}", "0"),)}
    return open_evaluator(two_loops, sources=(source,), flags=("-DANSWER=1",), **runs)


def test_a_short_run_counts_as_much_as_a_long_one(evaluator):
    profile = evaluator.baseline_profile
    assert all(0.3 < profile[FunctionId(0, name)] / total(profile) <= 0.51 for name in ("up", "down"))


def test_a_candidate_that_is_wrong_only_on_a_holdout_is_not_kept(evaluator, monkeypatch):
    monkeypatch.setattr("passopt.tuning.confirmation._MOST_PAIRS", 5)
    with plain_program(replace(evaluator.workload, flags=("-DANSWER=2",)), evaluator.compiler) as wrong:
        tuned = judged(evaluator, [TunedBuild({}, wrong)])
    assert tuned.fallback == "the best candidate fails on a holdout: standard output differs"
    assert len(tuned.runs.each) == 2
    assert tuned.of_result(tuned.runs).speedup == 1
