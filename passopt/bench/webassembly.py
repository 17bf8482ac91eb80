"""What is left of each file's gain once it is a module, and Binaryen's wasm-opt has worked on both versions."""

import tempfile
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean, median

from msgspec import Struct
from tqdm import tqdm

from passopt.bench.comparisons import Run
from passopt.bench.results import Journal, Report, markdown_table
from passopt.bench.searches import plan_path
from passopt.bench.subjects import Benchmark
from passopt.bench.usage import usage_of
from passopt.compiler.toolchain import zig_folder
from passopt.corpus.targets import WASM
from passopt.engines.pool import EnginePool
from passopt.objectives.size import SizeObjective
from passopt.objects.object_file import ObjectFile
from passopt.plans.plan import load_plan
from passopt.search.options import SearchOptions

_LINK = "--no-entry --allow-undefined --export-table --strip-all --keep-section=target_features".split()
_LEGEND = (
    "Each file is linked by itself, with its global symbols as exports and all that it needs as imports. Gains are "
    "geometric means. Those of modules count the whole stripped file."
)
_HEADERS = ("budget", "files", "objects", "modules", "after wasm-opt -Oz", "total bytes", "median file", "larger")


class Sizes(Struct, frozen=True):
    """The bytes of one version of a file."""

    object: int
    linked: int
    after_wasm_opt: int


class ModuleRecord(Struct, frozen=True):
    run: Run
    baseline: Sizes
    result: Sizes


def _sizes(built: ObjectFile) -> Sizes:
    exports = [f"--export={name}" for name, symbol in built.defined.items() if symbol.binding == "global"]
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        source, linked, optimised = (Path(scratch, name) for name in ("in.o", "linked.wasm", "optimised.wasm"))
        source.write_bytes(built.content)
        usage_of([zig_folder() / "zig", "wasm-ld", source, *_LINK, *exports, "-o", linked])
        usage_of(["wasm-opt", "-Oz", "--strip-target-features", linked, "-o", optimised])
        return Sizes(built.size, linked.stat().st_size, optimised.stat().st_size)


def _row(budget: int, records: list[ModuleRecord]) -> list[object]:
    ratios = [
        [getattr(each.result, stage) / getattr(each.baseline, stage) for each in records]
        for stage in Sizes.__struct_fields__
    ]
    total = sum(each.result.after_wasm_opt for each in records) / sum(each.baseline.after_wasm_opt for each in records)
    gains = [f"{1 - ratio:.2%}" for ratio in (*map(geometric_mean, ratios), total, median(ratios[-1]))]
    return [budget, len(records), *gains, sum(ratio > 1 for ratio in ratios[-1])]


def webassembly_report(benchmark: Benchmark) -> Report | None:
    """Measure the selected files as modules. The plans are those of `gains`, and only missing ones are searched."""
    benchmark = replace(benchmark, selection=replace(benchmark.selection, targets=(WASM,)))
    toolchain, journal = benchmark.selection.toolchain, Journal(benchmark.folder / "webassembly.jsonl", ModuleRecord)
    runs, done = [search.run for search in benchmark.planned()], {record.run: record for record in journal.read()}
    if benchmark.measuring:
        entries = {(each.project, each.name, each.target): each for each in benchmark.corpus.manifest.entries}
        with EnginePool(toolchain.library, benchmark.jobs) as pool:
            for run in tqdm([run for run in runs if run not in done], "modules", unit="file", disable=None):
                unit = benchmark.corpus.unit(entries[run.project, run.file, run.target], toolchain.compiler)
                outcome = SizeObjective(unit, pool, SearchOptions()).replay(load_plan(plan_path(benchmark.plans, run)))
                done[run] = ModuleRecord(run, _sizes(outcome.baseline), _sizes(outcome.result))
                journal.append(done[run])
    if not (records := sorted((done[run] for run in runs if run in done), key=lambda each: each.run.budget)):
        return None
    rows = [_row(budget, list(group)) for budget, group in groupby(records, lambda each: each.run.budget)]
    return Report(f"{_LEGEND}\n\n{markdown_table(_HEADERS, rows)}", records)
