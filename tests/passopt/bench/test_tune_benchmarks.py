import json
import math
import os
import shutil
import subprocess
from dataclasses import replace

import pytest

from cli.main import main
from passopt.bench.builds.trees import tree_pair
from passopt.bench.tuning.gains import own_cores
from passopt.bench.tuning.programs import OUTPUT, OWN_BUILDS, Program
from passopt.bench.tuning.tables import comparison
from passopt.errors import LimitError
from passopt.policy.network import shipped_policy
from passopt.tuning.confirmation import PairedTiming
from passopt.tuning.running import copied


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch, llvm_tool, needs):
    llvm_tool("ld.lld"), llvm_tool("llvm-profdata"), needs("make", "ar")
    monkeypatch.setattr("passopt.bench.tuning.gains.cache_folder", lambda: tmp_path)  # other tests have their cores
    monkeypatch.setattr("passopt.bench.tuning.programs._SHARE_OF_ROUNDS", 0.04)
    monkeypatch.setattr("passopt.bench.tuning.gains._ROUNDS", 5)
    monkeypatch.setattr("passopt.tuning.confirmation._MOST_PAIRS", 5)

    def run(subject, *words):
        always = ["--split", "development", "--workloads", "ray-tracer", "-o", str(tmp_path), "--candidates", "1"]
        assert main(["bench", subject, *always, "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)[subject]

    return run


def test_a_run_that_was_cut_short_has_a_table_and_another_policy_redoes_only_its_own_part(bench, tmp_path):
    (first,) = bench("tune", "--tunings", "random")["workloads"]
    assert first["built"]["-O3"]["digest"] != first["built"]["PGO+LTO"]["digest"]
    assert first["speedups"].keys() == {"PGO+LTO over -O3", "random over -O3"}
    assert bench("tune", "--report-only")["workloads"] == [first]
    policy = shutil.copytree(shipped_policy("speed"), tmp_path / "policy")
    (policy / "policy.json").write_text((policy / "policy.json").read_text() + "\n")
    (second,) = bench("tune", "--tunings", "random", "no-workload", "--speed-policy", str(policy))["workloads"]
    assert second["built"] == first["built"] | {"no-workload": second["built"]["no-workload"]}
    assert second["speedups"] == first["speedups"] | {
        "no-workload over -O3": second["speedups"]["no-workload over -O3"]
    }
    assert bench("tune", "--report-only")["workloads"] == [first]


def test_a_candidates_cost_is_set_beside_its_compiles_link_and_runs(bench, monkeypatch):
    monkeypatch.setattr("passopt.bench.tuning.costs._SIZES", (4,))
    monkeypatch.setattr("passopt.bench.tuning.costs._REPEATS", 1)
    costs = bench("tune-cost")
    assert [(each["files"], each["lto"], each["compiles"] > 0) for each in costs] == [
        (4, False, True),
        (4, True, False),
    ]
    assert all(each["runs"] > 0 for each in costs)


@pytest.mark.parametrize("name", OWN_BUILDS)
def test_a_librarys_own_build_gives_a_program_with_three_inputs(name, tmp_path, toolchain, needs):
    needs("make", "cmake", "ar")
    tree, program = replace(tree_pair(tmp_path, name, toolchain)[0], folder=tmp_path / "my projé"), Program(name)
    tree.require(*program.command(tree, toolchain.compiler, ["-O0"]))
    with copied(tree.folder / OUTPUT) as copy:
        shutil.rmtree(tree.folder)
        assert len({subprocess.check_output([copy, "2", seed]) for seed in "012"}) == 3


def test_benchmarks_that_run_at_once_share_no_core(tmp_path, monkeypatch):
    monkeypatch.setattr("passopt.bench.tuning.gains.cache_folder", lambda: tmp_path)
    allowed = os.sched_getaffinity(0)
    with own_cores(1):
        assert os.sched_getaffinity(0) == {min(allowed)}
        with pytest.raises(LimitError, match="have every core"), own_cores(1):
            pass
    assert os.sched_getaffinity(0) == allowed


def test_the_noise_of_a_geometric_mean_adds_up_in_squares():
    def timing(log, margin):
        return PairedTiming(math.exp(log), (math.exp(log - margin), math.exp(log + margin)), 20)

    found = comparison({"faster": timing(0.3, 0.03), "slower": timing(-0.1, 0.04)})
    assert [math.log(each) for each in (found.mean, *found.interval)] == pytest.approx([0.1, 0.075, 0.125])
    assert math.log(found.interval_across_workloads[1]) == pytest.approx(0.1 + 12.706 * 0.2, abs=1e-3)
    assert found.confirmed_slower == 1
