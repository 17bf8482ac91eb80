"""The subjects `builds` and `link-scaling`. Each measures what its journal lacks, and reports what is there."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

from passopt.bench.builds.build import GCC, Image
from passopt.bench.builds.generated import generated_program
from passopt.bench.builds.measurement import Baselines, LaunchedBuild, measure_baselines, measure_build
from passopt.bench.builds.platforms import MODES
from passopt.bench.builds.programs import PROGRAMS, Program
from passopt.bench.results import Journal, Report, markdown_table
from passopt.bench.searches import Selection
from passopt.bench.subjects import Benchmark
from passopt.errors import InputError
from passopt.search.budget import EFFORTS

_BASELINE_NAMES = {mode: f"clang {flags}" for mode, flags in MODES.items()} | {GCC: "gcc -Os -flto"}
_MODE_NAMES = {"none": "no LTO", "full": "full LTO", "thin": "ThinLTO"}
_LEGEND = (
    "Bytes are those of every section that is loaded. FAIL marks an image that failed its driver's checks, or printed "
    "something other than clang -Oz's does. Gain is against the same build without passopt. Code gain counts "
    "only code. CPU time is in plain builds of the whole program, measured just before. A relink follows "
    "a one-line edit, and includes its compile."
)


@dataclass(frozen=True)
class Medians:
    """The medians over programs for one mode and budget. Costs are CPU time, in plain builds of the whole program."""

    mode: str
    budget: int
    programs: int
    gain: float
    gain_over_gcc: float
    link_cost: float
    build_cost: float
    relink_cost: float
    code_gain: float | None


def _selected(selection: Selection) -> list[Program]:
    programs = [program for program in PROGRAMS if program.split == selection.split]
    chosen = [program for program in programs if program.name in (selection.projects or [program.name])]
    if selection.projects and not chosen:
        names = ", ".join(f"{program.name} ({program.split})" for program in PROGRAMS)
        raise InputError(f"builds has none of those projects in the {selection.split} split: choose from {names}")
    return chosen


def _complete(
    benchmark: Benchmark, journal: str, programs: Sequence[Program], modes: Sequence[str]
) -> list[LaunchedBuild]:
    """Measure the builds that the journal lacks, and return all that it has of these programs."""
    selection, builds = benchmark.selection, Journal(benchmark.folder / journal, LaunchedBuild)
    setting = {"engine": selection.engine, "policy": selection.identities["policy"]}
    for budget, program, mode in product(benchmark.budgets or [EFFORTS["default"]], programs, modes):
        if benchmark.measuring and not builds.read(**setting, budget=budget, program=program.name, mode=mode):
            builds.append(measure_build(program, mode, budget, selection))
    return [build for program in programs for build in builds.read(**setting, program=program.name)]


def _groups(builds: Sequence[LaunchedBuild]) -> dict[str, list[LaunchedBuild]]:
    """Group builds by mode and budget, under a title for each."""
    groups: dict[str, list[LaunchedBuild]] = {}
    for build in sorted(builds, key=lambda build: (build.budget, build.mode)):
        groups.setdefault(f"{_MODE_NAMES[build.mode]}, budget {build.budget}", []).append(build)
    return groups


def _costs(build: LaunchedBuild) -> list[float]:
    spent = (build.cost.link_seconds, build.cost.seconds, build.relink_seconds)
    return [seconds / build.plain_cost.seconds for seconds in spent]


def _medians(builds: Sequence[LaunchedBuild], baselines: dict[str, Baselines]) -> Medians:
    rows = [(b.gain, 1 - b.image.bytes / baselines[b.program].images[GCC].bytes, *_costs(b)) for b in builds]
    gain, over_gcc, link, whole, relink = map(median, zip(*rows, strict=True))
    known = [build.code_gain for build in builds if build.code_gain is not None]
    code_gain = median(known) if len(known) == len(builds) else None
    return Medians(builds[0].mode, builds[0].budget, len(builds), gain, over_gcc, link, whole, relink, code_gain)


def _passes(image: Image, baselines: Baselines) -> bool:
    return image.printed is not None and image.printed == baselines.images["none"].printed


def _fallbacks(build: LaunchedBuild) -> str:
    return "; ".join(reason + f" ({times} times)" * (times > 1) for reason, times in build.fallbacks.items()) or "-"


def _sizes_table(programs: Sequence[Program], baselines: dict[str, Baselines], builds: Sequence[LaunchedBuild]) -> str:
    columns = {name: {p: each.images[mode] for p, each in baselines.items()} for mode, name in _BASELINE_NAMES.items()}
    columns |= {f"passopt, {title}": {b.program: b.image for b in group} for title, group in _groups(builds).items()}

    def cell(name: str, images: dict[str, Image]) -> str:
        if name not in images:
            return "-"
        return f"{images[name].bytes:,}" + ("" if _passes(images[name], baselines[name]) else " FAIL")

    rows = [[p.name, p.platform.name, *(cell(p.name, images) for images in columns.values())] for p in programs]
    return markdown_table(("program", "platform", *columns), rows)


def _group_table(builds: Sequence[LaunchedBuild], baselines: dict[str, Baselines]) -> str:
    def figures(found: Medians) -> list[str]:
        costs = (found.link_cost, found.build_cost, found.relink_cost)
        code_gain = "-" if found.code_gain is None else f"{found.code_gain:.2%}"
        return [f"{found.gain:.2%}", code_gain, f"{found.gain_over_gcc:.2%}", *(f"{cost:.1f}" for cost in costs)]

    rows = [
        [
            *(build.program, *figures(_medians([build], baselines)), f"{build.plain_cost.seconds:.1f}"),
            *(f"{cost.link_resident_bytes / 2**20:.0f}" for cost in (build.plain_cost, build.cost)),
            "pass" if all(_passes(i, baselines[build.program]) for i in (build.image, build.edited_image)) else "FAIL",
            _fallbacks(build),
        ]
        for build in builds
    ]
    headers = (
        *("program", "gain", "code gain", "over gcc", "first link", "whole build", "relink", "plain CPU s"),
        *("plain link MB", "link MB", "both runs", "fallback"),
    )
    return markdown_table(headers, [*rows, ["median", *figures(_medians(builds, baselines)), *[""] * 5]])


def builds_report(benchmark: Benchmark, modes: Sequence[str]) -> Report | None:
    """Compare passopt's images of the split's real programs with clang's and gcc's. No modes means both with LTO."""
    selection, journal = benchmark.selection, Journal(benchmark.folder / "build-baselines.jsonl", Baselines)
    programs = _selected(selection)
    for program in programs:
        if benchmark.measuring and not journal.read(engine=selection.engine, program=program.name):
            journal.append(measure_baselines(program, selection))
    baselines = {each.program: each for each in journal.read(engine=selection.engine)}
    if not (programs := [program for program in programs if program.name in baselines]):
        return None
    builds = _complete(benchmark, "launched-builds.jsonl", programs, modes or ("full", "thin"))
    blocks = [_LEGEND, _sizes_table(programs, baselines, builds)]
    for title, group in _groups(builds).items():
        blocks += [f"### passopt, {title}", _group_table(group, baselines)]
    figures = {
        "baselines": [baselines[program.name] for program in programs],
        "builds": builds,
        "medians": [_medians(group, baselines) for group in _groups(builds).values()],
    }
    return Report("\n\n".join(blocks), figures)


def _scaling_row(title: str, build: LaunchedBuild) -> list[str]:
    kilobytes, cost = build.plain_image.bytes / 1024, build.cost
    spent = (build.plain_cost.seconds, cost.link_seconds, build.relink_seconds)
    return [
        *(title, f"{kilobytes:,.0f}", f"{build.gain:.2%}", f"{cost.link_seconds:.1f}"),
        *(f"{1000 * seconds / kilobytes:.0f}" for seconds in spent),
        *(f"{cost.link_resident_bytes / 2**20:.0f}", f"{cost.link_resident_bytes / 2**20 / kilobytes:.2f}"),
        _fallbacks(build),
    ]


def link_scaling_report(benchmark: Benchmark, modes: Sequence[str], kilobytes: Sequence[int]) -> Report | None:
    """Measure the cost of links for each KB, on generated programs of these sizes. No modes means full LTO."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        programs = [generated_program(size, Path(scratch, str(size))) for size in sorted(set(kilobytes))]
        builds = _complete(benchmark, "link-scaling.jsonl", programs, modes or ("full",))
    headers = (
        *("link", "plain KB", "gain", "link CPU s", "plain build, ms a KB", "link, ms a KB", "relink, ms a KB"),
        *("link MB", "MB a KB", "fallback"),
    )
    rows = [_scaling_row(title, build) for title, group in _groups(builds).items() for build in group]
    return Report(markdown_table(headers, rows), builds) if builds else None
