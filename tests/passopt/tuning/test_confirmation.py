import math

import numpy as np
import pytest

from passopt.tuning.confirmation import confirm, paired_timing
from passopt.tuning.running import RunFailure, Runner
from passopt.tuning.workload import Workload


def test_the_interval_is_that_of_the_trimmed_mean_of_the_log_ratios():
    # Trimmed: 3..8, mean 5.5. Winsorised: 3 3 3 4 5 6 7 8 8 8, variance 42.5 / 9. Five degrees of freedom: t = 2.5706.
    timing = paired_timing([math.exp(step / 100) for step in (1, 2, 3, 4, 5, 6, 7, 8, 9, 500)], [1.0] * 10)
    margin = 2.5706 * math.sqrt(42.5 / 9) / (0.6 * math.sqrt(10))
    assert timing.speedup == pytest.approx(math.exp(0.055))
    assert timing.interval == pytest.approx((math.exp((5.5 - margin) / 100), math.exp((5.5 + margin) / 100)), rel=1e-5)
    assert timing.is_faster


@pytest.mark.parametrize(("true_speedup", "least", "most"), [(1.0, 0, 0.05), (1.1, 0.9, 1)])
def test_under_drift_and_stalls_it_seldom_claims_a_false_win_and_finds_a_true_one(true_speedup, least, most):
    rng, wins = np.random.default_rng(0), []
    for _ in range(200):
        drift = np.exp(np.cumsum(rng.normal(0, 0.05, 40)))
        theirs, ours = drift * np.exp(0.04 * rng.standard_t(2, (2, 40)))
        wins.append(paired_timing(theirs, ours / true_speedup).is_faster)
    assert least <= np.mean(wins) <= most


def test_runs_that_take_turns_never_run_at_once_and_each_is_checked(script, tmp_path):
    log = tmp_path / "log"
    work = "n=0; while [ $n -lt 20000 ]; do n=$((n + 1)); printf {} >> " + f"{log}; done; echo $n"
    baseline, candidate = (script(name, work.format(name)) for name in "bc")
    runner = Runner(Workload(name="job", sources=(), run=("{exe}",)), baseline)
    log.unlink()
    confirm(runner, baseline, [candidate], in_turns=True, rounds=2)
    assert 4 < log.read_text().count("bc") < 4000
    with pytest.raises(RunFailure):
        confirm(runner, baseline, [script("wrong", "echo no")], in_turns=True, rounds=2)


def test_runs_are_interleaved_in_random_order_and_each_is_checked(script, tmp_path):
    log = tmp_path / "log"
    baseline, candidate = (script(name, f"printf {name} >> {log}; echo") for name in "bc")
    runner = Runner(Workload(name="job", sources=(), run=("{exe}",)), baseline)
    log.unlink()
    (timing,) = confirm(runner, baseline, [candidate], rounds=30)
    order = log.read_text()
    assert timing.pairs == 30
    assert {order[at : at + 2] for at in range(0, 60, 2)} == {"bc", "cb"}
    with pytest.raises(RunFailure):
        confirm(runner, baseline, [script("wrong", "echo no")], rounds=10)
