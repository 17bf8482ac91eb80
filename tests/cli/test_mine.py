import json

import numpy as np

from passopt.mining.sequences import greedy_cover
from passopt.policy.network import load_policy

SOURCE = """
static int step(int x) {{ return x > {n} ? x / {n} : x * x + {n}; }}
int sum{n}(int *p, int n) {{ int s = 0; for (int i = 0; i < n; i++) s += step(p[i]) {op} step(s); return s; }}
"""


def test_a_policy_mined_from_a_tiny_corpus_runs_on_both_engines(run_passopt, tmp_path):
    for n, op in enumerate("+^|", 3):
        (tmp_path / f"{n}.c").write_text(SOURCE.format(n=n, op=op))
    assert run_passopt("corpus", "3.c", "4.c", "5.c", "-o", "corpus", "--jobs", 1, cwd=tmp_path).returncode == 0
    mined = run_passopt("mine", "corpus", "-o", "policy", "--scale", 0.001, "--jobs", 1, cwd=tmp_path)
    assert mined.returncode == 0, mined.stderr

    policy = load_policy(tmp_path / "policy")
    assert policy.training["examples"] > 0
    layers = (*policy.actor, *policy.critic)
    assert all(np.isfinite(part).all() for layer in layers for part in layer)
    for engine in ("libllvm", "llvmlite"):
        words = ("3.c", "--policy", "policy", "--engine", engine, "--budget", 4, "--jobs", 1, "--json")
        result = json.loads(run_passopt("infer", *words, cwd=tmp_path).stdout)
        assert result["engine"] == engine and result["tries"] > 0


def test_the_list_that_adds_most_comes_before_a_near_copy_of_the_best():
    gains = np.array([[0.09, 0.10, 0.00], [0.09, 0.10, 0.00], [0.00, 0.00, 0.05]])
    assert greedy_cover(gains, 2) == [1, 2]
    assert greedy_cover(gains, 9) == [1, 2, 0]
