from pathlib import Path

from passopt.storage import read_versioned
from passopt.tuning.noise import VERSION, NoiseTable
from passopt.tuning.program import FunctionId


def test_a_noise_table_of_version_1_has_a_sigma_for_the_workload_and_for_each_function():
    table = read_versioned(Path(__file__).with_name("noise-1.json"), NoiseTable, "noise table", VERSION)
    (primes,) = table.workloads
    assert (table.profiler, primes.name, primes.runs) == ("wall", "primes", 3)
    assert 0 < primes.sigma < primes.mean
    assert primes.sigma_of(FunctionId(0, "main")) == primes.functions[0].sigma
