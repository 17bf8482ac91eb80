from dataclasses import replace

import pytest

from passopt.errors import InputError
from passopt.tuning.noise import (
    FunctionNoise,
    NoiseTable,
    WorkloadNoise,
    fingerprint,
    load_noise,
    reward_scale,
    save_noise,
    this_machine,
)
from passopt.tuning.program import FunctionId
from passopt.tuning.workload import Workload


def entry(name="sum", stamp="0", mean=1.0):
    return WorkloadNoise(name, stamp, 10, mean, 0.02, (FunctionNoise(0, "f", 0.6, 0.01), FunctionNoise(1, "f", 0.4, 0)))


@pytest.mark.parametrize(
    ("change", "sigma", "scale"),
    [(0, 1, 0.1), (0.99, 1, 0.1), (1, 1, 0.5), (-1.99, 1, 0.5), (2, 1, 1), (-30, 1, 1), (1e-9, 0, 1), (0, 0, 1)],
)
def test_a_change_within_the_noise_earns_little(change, sigma, scale):
    assert reward_scale(change, sigma) == scale


def test_a_function_has_its_own_sigma_or_else_the_programs():
    functions = [FunctionId(0, "f"), FunctionId(1, "f"), FunctionId(0, "new")]
    assert [entry().sigma_of(function) for function in functions] == [0.01, 0, 0.02]


def test_the_default_table_starts_empty_and_keeps_the_newest_figures_of_each_workload(monkeypatch, tmp_path):
    monkeypatch.setenv("PASSOPT_CACHE_DIR", str(tmp_path / "cache"))
    save_noise(load_noise("wall").updated([entry("a"), entry("b")]))
    save_noise(load_noise("wall").updated([entry("a", mean=2.0)]))
    assert load_noise("wall").workloads == (entry("a", mean=2.0), entry("b"))
    assert load_noise("perf").workloads == ()


@pytest.mark.parametrize(
    ("machine", "profiler", "cause"),
    [("Z80", "wall", "another machine: Z80"), (this_machine(), "perf", "for the perf profiler, not wall")],
    ids=["machine", "profiler"],
)
def test_a_table_that_was_measured_otherwise_is_refused(tmp_path, machine, profiler, cause):
    path = save_noise(NoiseTable(machine=machine, profiler=profiler), tmp_path / "noise.json")
    with pytest.raises(InputError, match=cause):
        load_noise("wall", path)


def test_a_negative_sigma_is_refused(tmp_path):
    path = save_noise(NoiseTable(machine=this_machine(), profiler="wall", workloads=(entry(),)), tmp_path / "n.json")
    path.write_text(path.read_text().replace("0.02", "-0.02"))
    with pytest.raises(InputError, match=r"not a valid noise table.*sigma"):
        load_noise("wall", path)


def test_figures_lapse_when_the_workload_changes(toolchain, tmp_path):
    compiler, source = toolchain.compiler, tmp_path / "sum.c"
    source.write_text("int main(void) {}")
    workload = Workload(name="sum", sources=(source,), run=("{exe}",))
    measured = entry(stamp=fingerprint(workload, compiler))
    table = NoiseTable(machine=this_machine(), profiler="wall", workloads=(measured,))
    assert table.find(workload, compiler) == measured
    assert table.find(replace(workload, run=("{exe}", "more")), compiler) is None
    source.write_text("int main(void) { return 0; }")
    assert table.find(workload, compiler) is None
