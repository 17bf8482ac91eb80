"""How much each workload's cost varies from run to run on this machine, and what a change within that is worth.

A sigma is the root mean square of the change that is measured when nothing has changed, in the unit of the mean.
"""

import hashlib
import math
import os
import platform
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean
from typing import Annotated

import msgspec

from passopt.cache import cache_folder
from passopt.compiler.toolchain import Compiler
from passopt.errors import InputError
from passopt.storage import attempting, read_bytes, read_versioned, write_json
from passopt.tuning.evaluator import ProgramEvaluator, total
from passopt.tuning.program import FunctionId, Profile
from passopt.tuning.running import RunFailure
from passopt.tuning.workload import Workload

VERSION = 1
DEFAULT_RUNS, FEWEST_RUNS, MOST_RUNS = 10, 2, 1000

_Cost = Annotated[float, msgspec.Meta(ge=0, le=1e300)]  # in the profiler's unit


def reward_scale(change: float, sigma: float) -> float:
    """Return the factor for a reward. `change` and `sigma` are in one unit; with no noise, a change counts in full."""
    rho = abs(change) / (2 * sigma) if sigma else float("inf")
    return 0.1 if rho < 0.5 else 0.5 if rho < 1 else 1.0


class FunctionNoise(msgspec.Struct, frozen=True):
    source: int
    name: str
    mean: _Cost
    sigma: _Cost


class WorkloadNoise(msgspec.Struct, frozen=True):
    """The mean and sigma of one workload's cost, and of each of its functions' costs."""

    name: str
    fingerprint: str
    runs: int
    mean: _Cost
    sigma: _Cost
    functions: tuple[FunctionNoise, ...]  # the costliest first

    def sigma_of(self, function: FunctionId) -> float:
        """Return the function's sigma, or the whole program's if no run saw it, because it was cold or inlined."""
        return next((entry.sigma for entry in self.functions if (entry.source, entry.name) == function), self.sigma)


class NoiseTable(msgspec.Struct, frozen=True, kw_only=True):
    """The noise of workloads under one profiler on one machine, as `passopt noise` stores it."""

    version: int = VERSION
    machine: str
    profiler: str
    workloads: tuple[WorkloadNoise, ...] = ()

    def find(self, workload: Workload, compiler: Compiler) -> WorkloadNoise | None:
        """Return the workload's noise, or None if it was not measured or has changed since."""
        wanted = (workload.name, fingerprint(workload, compiler))
        return next((entry for entry in self.workloads if (entry.name, entry.fingerprint) == wanted), None)

    def updated(self, measured: Iterable[WorkloadNoise]) -> "NoiseTable":
        by_name = {entry.name: entry for entry in (*self.workloads, *measured)}
        return msgspec.structs.replace(self, workloads=tuple(by_name.values()))


def this_machine() -> str:
    """Describe this machine by its processor. The host's name would change with each start of a container."""
    model = re.search(r"^(?:model name|CPU part)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else 'unknown'}, {os.cpu_count()} cores, {platform.machine()}"


def fingerprint(workload: Workload, compiler: Compiler) -> str:
    """Return a hash of the sources, flags, commands and compiler. Headers and input files are not in it."""
    settings = (workload.flags, workload.link_flags, workload.run, workload.short_run, compiler.version)
    sources = (read_bytes((workload.folder or Path()) / source) for source in workload.sources)
    return hashlib.sha256(b"\0".join((repr(settings).encode(), *sources))).hexdigest()[:16]


def measure_noise(evaluator: ProgramEvaluator, runs: int = DEFAULT_RUNS) -> WorkloadNoise:
    """Compare the baseline with itself `runs` times, as a candidate would be compared with it."""
    try:
        pairs = [evaluator.compare(evaluator.baseline, evaluator.baseline) for _ in range(runs)]
    except RunFailure as failure:
        raise InputError(f"{evaluator.workload.name}: {failure}") from failure
    references = [total(reference) for _, reference in pairs]

    def spread(cost: Callable[[Profile], float]) -> tuple[float, float]:
        # A change is a share of its own pair's total, since the machine's speed drifts from pair to pair.
        changes = [(cost(one) - cost(other)) / (total(other) or 1) for one, other in pairs]
        return fmean(cost(other) for _, other in pairs), fmean(references) * math.sqrt(fmean(c * c for c in changes))

    def of_function(function: FunctionId) -> FunctionNoise:
        return FunctionNoise(*function, *spread(lambda profile: profile.get(function, 0.0)))

    functions = map(of_function, sorted({function for pair in pairs for profile in pair for function in profile}))
    return WorkloadNoise(
        evaluator.workload.name,
        fingerprint(evaluator.workload, evaluator.compiler),
        runs,
        *spread(total),
        tuple(sorted(functions, key=lambda function: -function.mean)),
    )


def default_noise_path(profiler: str) -> Path:
    """Return where this machine's table is kept. Machines that share a home folder have one each."""
    return cache_folder() / "noise" / f"{profiler}-{hashlib.sha256(this_machine().encode()).hexdigest()[:8]}.json"


def load_noise(profiler: str, path: Path | None = None) -> NoiseTable:
    """Read this machine's table for `profiler`. With no `path` it is the default one, empty until it is measured."""
    if path is None:
        path = default_noise_path(profiler)
        if not path.exists():
            return NoiseTable(machine=this_machine(), profiler=profiler)
    table, refusal = read_versioned(path, NoiseTable, "noise table", VERSION), f"cannot use the noise table {path}"
    if table.profiler != profiler:
        raise InputError(f"{refusal}: it is for the {table.profiler[:80]} profiler, not {profiler}")
    if table.machine != this_machine():
        raise InputError(f"{refusal}: it is for another machine: {table.machine[:200]}")
    return table


def save_noise(table: NoiseTable, path: Path | None = None) -> Path:
    if path is None:
        path = default_noise_path(table.profiler)
        with attempting(f"make {path.parent}"):
            path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, msgspec.to_builtins(table))
    return path
