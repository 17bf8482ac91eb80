"""Whether the script of each file's search builds the promised object, and how long it takes."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

from msgspec import Struct
from tqdm import tqdm

from passopt.bench.comparisons import Run
from passopt.bench.results import Journal, Report, markdown_table
from passopt.bench.searches import Selection, plan_path
from passopt.bench.subjects import Benchmark
from passopt.bench.usage import usage_of
from passopt.corpus.projects import SourceFile
from passopt.errors import ToolchainError
from passopt.objects.object_file import read_object
from passopt.storage import read_bytes

_HEADERS = ("target", "budget", "files", "no larger", "larger", "no script", "script CPU s", "slowest", "clang CPU s")


class ScriptRecord(Struct, frozen=True):
    """What the script of one search built. If there is no script, `failure` says why."""

    run: Run
    promised_bytes: int
    bytes: int = 0
    cpu_seconds: float = 0.0
    compiler_seconds: float = 0.0
    failure: str | None = None


def _measure(selection: Selection, source: SourceFile, run: Run, promised: int, plan: Path) -> ScriptRecord:
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        script, output = Path(scratch, "build.sh"), Path(scratch, "out.o")
        plain = usage_of([*selection.toolchain.compiler.command, *source.flags, "-Oz", "-c", source.path, "-o", output])
        try:
            replay = selection.run("infer", 1, source.path, "--plan", plan, "--script", script, "--", *source.flags)
            used = usage_of(["sh", script, output])
        except ToolchainError as error:
            return ScriptRecord(run, promised, failure=str(error).strip())
        size = read_object(read_bytes(output)).size
    promised = min(promised, json.loads(replay.output)["bytes"])
    return ScriptRecord(run, promised, size, round(used.cpu_seconds, 2), round(plain.cpu_seconds, 2))


def _row(target: str, budget: int, records: list[ScriptRecord]) -> list[object]:
    built = [each for each in records if not each.failure]
    larger = sum(each.bytes > each.promised_bytes for each in built)
    seconds = [each.cpu_seconds for each in built]
    times = (sum(seconds), max(seconds, default=0), sum(each.compiler_seconds for each in built))
    counts = (len(records), len(built) - larger, larger, len(records) - len(built))
    return [target, budget, *counts, *(f"{each:.1f}" for each in times)]


def script_report(benchmark: Benchmark) -> Report | None:
    """Run the script of each selected source. The plans are those of `gains`, and only missing ones are searched."""
    selection, journal = benchmark.selection, Journal(benchmark.folder / "script.jsonl", ScriptRecord)
    searches, done = benchmark.planned(), {record.run: record for record in journal.read()}
    if benchmark.measuring:
        sources = {(each.project, each.name, each.target): each for each in selection.sources(selection.targets)}
        for search in tqdm([each for each in searches if each.run not in done], "scripts", unit="file", disable=None):
            run, plan = search.run, plan_path(benchmark.plans, search.run)
            done[run] = _measure(selection, sources[run.project, run.file, run.target], run, search.bytes, plan)
            journal.append(done[run])
    if not (records := [done[search.run] for search in searches if search.run in done]):
        return None
    groups = defaultdict(list)
    for record in records:
        groups[record.run.target, record.run.budget].append(record)
    table = markdown_table(_HEADERS, [_row(*key, group) for key, group in groups.items()])
    failures = [f"- {each.run.project}/{each.run.file}: {each.failure}" for each in records if each.failure]
    return Report("\n".join((table, "", *failures)).rstrip(), records)
