import json
from pathlib import Path

import pytest

from passopt.tuning.noise import load_noise

EXAMPLE = Path(__file__).parents[2] / "examples/workloads"


@pytest.fixture
def workloads(tmp_path):
    path = tmp_path / "workloads.toml"
    table = "[[workload]]\nname = '{}'\nsources = '{}'\nrun = '{{exe}} {}'\n"
    runs = {"small": 300_000, "larger": 600_000, "failing": 0}
    path.write_text("".join(table.format(name, EXAMPLE / "primes.c", limit) for name, limit in runs.items()))
    return path


def test_noise_is_measured_for_each_workload_and_added_to_the_table(run_passopt, workloads, tmp_path):
    words = ["noise", "--workloads", workloads, "--runs", 3, "-o", tmp_path / "noise.json"]
    done = run_passopt(*words, "--only", "small", "--json")
    assert done.returncode == 0, done.stderr
    (small,) = json.loads(done.stdout)["workloads"]
    assert (small["name"], small["runs"], small["functions"][0]["name"]) == ("small", 3, "main")
    assert small["mean"] == pytest.approx(sum(function["mean"] for function in small["functions"]))
    assert small["sigma"] > 0
    assert "larger" in run_passopt(*words, "--only", "Larger").stdout
    assert [entry.name for entry in load_noise("wall", tmp_path / "noise.json").workloads] == ["small", "larger"]


def test_a_workload_that_fails_is_named_and_nothing_is_written(run_passopt, workloads, tmp_path):
    done = run_passopt("noise", "--workloads", workloads, "--only", "failing", "-o", tmp_path / "noise.json")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "failing" in done.stderr
    assert not (tmp_path / "noise.json").exists()


def test_a_file_of_another_kind_is_never_replaced(run_passopt, workloads):
    before = workloads.read_text()
    done = run_passopt("noise", "--workloads", workloads, "-o", workloads)
    assert (done.returncode, workloads.read_text()) == (1, before)
    assert "not valid JSON" in done.stderr
