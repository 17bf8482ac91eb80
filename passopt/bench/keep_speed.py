"""The subject `keep-speed`: the bytes that a search saves on a Cortex-M4, and the instructions that then run.

Each instruction moves qemu's clock on by the same time, so the board's timer counts them, those of the C library too.
"""

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from passopt.bench.builds.platforms import CORTEX_M4
from passopt.bench.builds.trees import Tree
from passopt.bench.results import Journal, Report, markdown_table
from passopt.bench.subjects import Benchmark
from passopt.cache import Cache
from passopt.compiler.unit import load_unit
from passopt.driver.driver import Driver, Options
from passopt.errors import InputError, ToolchainError
from passopt.objects.object_file import ObjectFile
from passopt.search.budget import EFFORTS
from passopt.tuning.suite import builtin_names, builtin_workloads
from passopt.tuning.workload import Workload

_SOURCES = Path(__file__).parent / "builds" / "sources"
_GCC = f"{CORTEX_M4.gcc_prefix}gcc"
_PROCESSOR = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -fshort-enums".split()
_FOR_CLANG = (
    *(CORTEX_M4.clang_flags, "-isystem/usr/include/newlib", "-ffunction-sections", "-fdata-sections"),
    *("-DSSIZE_MAX=__INT_MAX__", "-DSTBI_NO_THREAD_LOCALS"),  # the board has no operating system
)
_LIBRARIES = "-nostdlib -Wl,--gc-sections,--start-group -lm -lc -lrdimon -lgcc -Wl,--end-group".split()
_CLOCK = ("-icount", "shift=6,sleep=off")
_INSTRUCTIONS_A_TICK = 40 / 2**6  # the timer runs at 25 MHz, and lasts twice as long as the longest workload
_RUN_SECONDS = "120"
_CACHE_BYTES = 1 << 30
_LEGEND = (
    "Each workload's files are compiled for a Cortex-M4, with no LTO. Bytes are those of its objects. Instructions are "
    "those of the whole run, as a multiple of the baseline's. Means are geometric."
)


@dataclass(frozen=True)
class Counts:
    """The bytes of a workload's objects, and the instructions that its program runs."""

    bytes: int
    instructions: int


@dataclass(frozen=True)
class SpeedRecord:
    """One workload as the compiler makes it, and after searches without `--keep-speed` and with it."""

    engine: str
    policy: str
    budget: int
    workload: str
    baseline: Counts
    smallest: Counts
    kept: Counts

    @property
    def ratios(self) -> list[float]:
        """The bytes and the instructions of each search, over the baseline's."""
        found = ((each.bytes, each.instructions) for each in (self.smallest, self.kept))
        return [r for size, run in found for r in (size / self.baseline.bytes, run / self.baseline.instructions)]


def run_counted(workload: Workload, objects: Sequence[ObjectFile], tree: Tree) -> tuple[Counts, list[str]]:
    """Link `objects` with the workload's harness and run them. Return the counts, and what the workload printed."""
    gcc, names = (_GCC, "-O2", *_PROCESSOR), [f"{index}.o" for index in range(len(objects))]
    # With Debian's headers, PRIx64 is defined only after sys/types.h.
    tree.require(*gcc, "-Dmain=workload_main", "-include", "sys/types.h", "-c", workload.sources[-1], "-o", "harness.o")
    for name, built in zip(names, objects, strict=True):
        (tree.folder / name).write_bytes(built.content)
    start = (f'-DROUNDS="{workload.short_run[-1]}"', _SOURCES / "counting.c", _SOURCES / CORTEX_M4.start_up)
    tree.require(*gcc, *start, "harness.o", *names, *_LIBRARIES, "-T", _SOURCES / "cortex_m.ld", "-o", "image.elf")
    *printed, ticks = tree.require("timeout", _RUN_SECONDS, *CORTEX_M4.emulator.split(), "image.elf", *_CLOCK).split()
    return Counts(sum(built.size for built in objects), round(int(ticks) * _INSTRUCTIONS_A_TICK)), printed


def _measure(workload: Workload, budget: int, benchmark: Benchmark, scratch: Path) -> SpeedRecord:
    selection, flags = benchmark.selection, ("-Oz", *_PROCESSOR, *_FOR_CLANG, *workload.flags)
    toolchain, tree = selection.toolchain, Tree(scratch, "", (), os.environ)
    cache = Cache(benchmark.folder / "tries" if benchmark.cached else scratch / "tries", _CACHE_BYTES)
    builds = []
    for keep_speed in (False, True):
        options = Options(budget=budget, policy=selection.policy_folder, jobs=benchmark.jobs, keep_speed=keep_speed)
        with Driver(options, cache) as driver:
            pool = driver.pool(toolchain.library)
            units = [load_unit(source, flags, toolchain.compiler, pool) for source in workload.sources[:-1]]
            builds.append([driver.optimise(unit, pool, driver.request)[0].result for unit in units])
    runs = [run_counted(workload, objects, tree) for objects in ([unit.baseline for unit in units], *builds)]
    if any(printed != runs[0][1] for _, printed in runs):
        raise ToolchainError(f"{workload.name} prints something else with passopt's objects")
    return SpeedRecord(selection.engine, selection.identities["policy"], budget, workload.name, *(c for c, _ in runs))


def _table(records: Sequence[SpeedRecord]) -> str:
    def cells(ratios: Sequence[float]) -> list[str]:
        return [f"{ratio:.3f}" if column % 2 else f"{1 - ratio:.1%}" for column, ratio in enumerate(ratios)]

    columns = list(zip(*(record.ratios for record in records), strict=True))
    rows = [[each.workload, f"{each.baseline.bytes:,}", *cells(each.ratios)] for each in records]
    rows += [[name, "", *cells(list(map(over, columns)))] for name, over in (("mean", geometric_mean), ("worst", max))]
    headers = ("workload", "-Oz bytes", "gain", "instructions", "gain with --keep-speed", "instructions")
    return markdown_table(headers, rows)


def keep_speed_report(benchmark: Benchmark, names: Sequence[str]) -> Report | None:
    """Search the split's workloads that are written in C, or only `names`, with and without `--keep-speed`."""
    selection, journal = benchmark.selection, Journal(benchmark.folder / "keep-speed.jsonl", SpeedRecord)
    setting = {"engine": selection.engine, "policy": selection.identities["policy"]}
    for workload in builtin_workloads(selection.split, names or None) if benchmark.measuring else ():
        if any(source.suffix != ".c" for source in workload.sources):  # the board has no C++ library
            if names:
                raise InputError(f"keep-speed runs only workloads in C, and {workload.name} has C++")
            continue
        if not (shutil.which(_GCC) and shutil.which(CORTEX_M4.emulator.split()[0])):
            raise ToolchainError(f"keep-speed needs more packages: apt install {CORTEX_M4.packages}")
        for budget in benchmark.budgets or [EFFORTS["default"]]:
            if not journal.read(**setting, budget=budget, workload=workload.name):
                with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
                    journal.append(_measure(workload, budget, benchmark, Path(scratch)))
    records = [each for each in journal.read(**setting) if each.workload in builtin_names(selection.split)]
    blocks = [
        f"### budget {budget}\n\n{_table([each for each in records if each.budget == budget])}"
        for budget in sorted({each.budget for each in records})
    ]
    return Report("\n\n".join((_LEGEND, *blocks)), records) if records else None
