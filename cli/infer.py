"""`passopt infer`: make one file, or a whole project, smaller."""

import os
import sys
import time
import warnings
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from pathlib import Path

from colorama import Fore

from cli.main import ask_server
from cli.output import paint, print_json, print_table, printable, progress_bar
from passopt.compiler.command import arguments_in, last_of
from passopt.compiler.toolchain import ENGINES
from passopt.driver.driver import Driver, Options
from passopt.driver.project import ProjectJob, optimise_project, project_jobs
from passopt.driver.result import FileResult, ProjectResult, Result
from passopt.driver.settings import users_cache, users_exclusions
from passopt.driver.shared_server import SharedServer
from passopt.errors import InputError, PassoptError
from passopt.objects.demangle import demangle
from passopt.objects.object_file import DEFAULT_FRAME_GROWTH
from passopt.plans.plan import load_plan
from passopt.search.budget import EFFORTS
from passopt.storage import check_destinations, write_together

_TABLE_ROWS = 12
_NAME_WIDTH = 36
_PASSES_WIDTH = 72


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "passopt infer INPUT [options] [-- COMPILER FLAGS]"
    parser.epilog = "Words after -- go to the compiler. The baseline is -Oz (-O3 for speed), unless they name a level."
    add = parser.add_argument
    add("input", type=Path, metavar="INPUT", help="C, C++, .ll or .bc; or a compile_commands.json")
    where = parser.add_mutually_exclusive_group().add_argument
    where("-o", "--output", type=Path, metavar="OUT.o", help="the object (default: NAME.o); for a project, a folder")
    where("--in-place", action="store_true", help="for a project: replace the build's own objects")
    amount = parser.add_mutually_exclusive_group().add_argument
    efforts = ", ".join(f"{name} {tries}" for name, tries in EFFORTS.items())
    amount("--effort", choices=tuple(EFFORTS), help=f"tries for each function: {efforts}")
    amount("--budget", type=int, metavar="N", help="tries for each function, on average")
    add("--policy", metavar="DIR|random|fixed", help="a policy, a training run or a portfolio (default: shipped)")
    add("--seed", type=int, metavar="N", help="the seed of the search (default: 0)")
    add(
        "--objective",
        choices=("size", "speed"),
        default="size",
        help="what to optimise (default: size); a plan for speed is only predicted, and `passopt tune` measures one",
    )
    add("--plan", type=Path, metavar="FILE", help="replay this plan, with no search; for a project, a folder")
    add("--plan-out", type=Path, metavar="FILE", help="save the plan; for a project, a folder")
    add("--script", type=Path, metavar="FILE.sh", help="write a script that builds the object with clang and opt alone")
    add("--engine", choices=ENGINES, help="the compiler's own libLLVM, or the embedded llvmlite (default: auto)")
    add("--cc", metavar="PATH", help="the clang to use")
    add("--jobs", type=int, metavar="N", help="the number of compile workers (default: one for each core)")
    elsewhere = parser.add_mutually_exclusive_group().add_argument
    elsewhere("--server", metavar="ADDRESS", help="get the plan from this `passopt serve` (default: $PASSOPT_SERVER)")
    elsewhere("--ray", metavar="ADDRESS|local", help="for a project: search its files on a Ray cluster")
    add(
        "--frame-growth",
        type=int,
        metavar="BYTES",
        help=f"how much the stack of a chain of calls may grow (default: {DEFAULT_FRAME_GROWTH})",
    )
    add("--exclude", action="append", metavar="PATTERN", help="leave these functions as the compiler made them")
    add("--no-secrets", action="store_true", help="the code holds no secrets: it may gain branches and lose wipes")
    add(
        "--keep-speed", action=BooleanOptionalAction, help="take only savings that should cost no time (-Os implies it)"
    )
    add("--unchecked-passes", action="store_true", help="let a plan or policy run passes from outside the catalogue")
    add("--report", type=Path, metavar="FILE.html", help="write a self-contained HTML page")
    add("--json", action="store_true", help="print one JSON document")


def run(arguments: Namespace) -> int:
    # The policy's matrices are tiny, and OpenBLAS's idle threads spin on the cores that the workers need.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    given = {option.name: getattr(arguments, option.name) for option in fields(Options)}
    try:
        options = Options(**{name: value for name, value in given.items() if value is not None})
    except InputError as error:
        arguments.usage_error(str(error))
    is_project = arguments.input.suffix.lower() == ".json"
    if arguments.in_place and not is_project:
        arguments.usage_error("--in-place is for a compile_commands.json")
    if arguments.objective == "speed" and arguments.report:
        arguments.usage_error("--report shows bytes saved, so it is for size")
    if arguments.script and is_project:
        arguments.usage_error("--script is for one file: for a project, use --plan-out")
    if arguments.ray is not None and not is_project:
        arguments.usage_error("--ray is for a compile_commands.json")
    if is_project:
        folder = None if arguments.in_place else arguments.output or Path("passopt-out")
        jobs, unread = project_jobs(arguments.input, arguments.flags, folder, arguments.plan, arguments.plan_out)
    patterns, excluded = users_exclusions([job.command.source for job in jobs] if is_project else [arguments.input])
    with _driver(arguments, replace(options, exclude=(*options.exclude, *patterns))) as driver:
        driver.shared_patterns = set(patterns).difference(options.exclude)
        if is_project:
            jobs = [replace(job, excluded=job.command.source in excluded) for job in jobs]
            _run_project(arguments, driver, folder, jobs, unread)
        else:
            _run_file(arguments, driver, bool(excluded))
    return 0


def _driver(arguments: Namespace, options: Options) -> AbstractContextManager[Driver]:
    cache = users_cache(str(arguments.input))
    if arguments.ray is not None:
        from passopt.cluster.ray_driver import ray_driver  # the core loads no extras

        return ray_driver(options, cache, arguments.ray)
    address = os.environ.get("PASSOPT_SERVER", "").strip() if arguments.server is None else arguments.server
    return Driver(options, cache, SharedServer(address, ask_server, warnings.warn) if address else None)


def _naming_the_output(flags: list[str], output: Path) -> list[str]:
    """Return `flags` with the dependency file and its target named after `output`, not after a scratch file."""
    options = arguments_in(flags)
    plain = last_of(options, "-MD", "-MMD").name
    if not (plain or any(each.name.startswith(("-Wp,-MD,", "-Wp,-MMD,")) for each in options)):
        return flags
    target = [] if last_of(options, "-MT", "-MQ").name else ["-MQ", str(output)]
    file = ["-MF", str(output.with_suffix(".d"))] if plain and not last_of(options, "-MF").name else []
    return [*flags, *target, *file]


def _run_file(arguments: Namespace, driver: Driver, excluded: bool) -> None:
    source = arguments.input
    output = arguments.output or Path(f"{source.stem}.o")
    outputs = filter(None, (output, arguments.plan_out, arguments.report, arguments.script))
    check_destinations(outputs, filter(None, (source, arguments.plan)))
    plan = load_plan(arguments.plan) if arguments.plan else None
    with progress_bar("tries") as bar:

        def advance(spent: int, allowed: int) -> None:
            bar.total = allowed
            bar.update(spent - bar.n)

        flags = _naming_the_output(arguments.flags, output)
        result = driver.optimise_source(
            source, flags, plan=plan, progress=advance, output=output, excluded=excluded, script=arguments.script
        )
    contents = {arguments.plan_out: result.plan.encode()} if arguments.plan_out else {}
    if arguments.report:
        whole = ProjectResult((FileResult(str(source), str(output), result),), result.seconds)
        contents[arguments.report] = _page(source, whole)
    write_together({**contents, **result.side_files, output: result.object_code})
    if arguments.json:
        print_json({"output": str(output), **result.to_dict()})
        return
    if result.objective == "speed":
        _print_for_speed(output, [result])
    else:
        if not result.fallback:
            _print_functions(result)
        _print_total(output, result)
    if result.fallback:
        print(paint(f"kept the baseline: {printable(result.fallback)}", Fore.YELLOW))


def _run_project(
    arguments: Namespace, driver: Driver, folder: Path | None, jobs: list[ProjectJob], unread: list[FileResult]
) -> None:
    started = time.monotonic()
    if arguments.report:
        used = [path for job in jobs for path in (job.command.source, job.command.output, job.output) if path]
        check_destinations([arguments.report], [arguments.input, *used], folders_to_come=True)
    with progress_bar("files", len(jobs)) as bar:
        project = ProjectResult((*optimise_project(jobs, driver, bar.update), *unread), time.monotonic() - started)
    if not project.done:
        raise PassoptError(f"no file of {arguments.input} could be done: {project.files[0].error}")
    for file in project.failed:
        print(f"passopt: warning: left out {printable(file.name)}: {printable(file.error)}", file=sys.stderr)
    if arguments.report:
        write_together({arguments.report: _page(arguments.input, project)})
    if arguments.json:
        print_json(project.to_dict())
    elif any(result.objective == "speed" for _, result in project.done):
        _print_for_speed(folder or "in place", [result for _, result in project.done])
    else:
        _print_files(project)
        _print_total(folder or "in place", project)


def _print_for_speed(output: object, results: list[Result]) -> None:
    functions = [each for result in results if not result.fallback for each in result.functions if each.bytes]
    edited = [each for each in functions if each.summary != "stock"][:_TABLE_ROWS]
    if rows := [(printable(demangle(f.name), _NAME_WIDTH), printable(f.summary, _PASSES_WIDTH)) for f in edited]:
        print_table(("function", "passes"), rows, ("left", "left"))
    predicted = any(result.predicted for result in results)
    how = "predicted, not measured: `passopt tune` times one on your workload" if predicted else "one that tune timed"
    verdict = "" if all(result.fallback for result in results) else f". The plan for speed is {how}"
    print(f"{printable(output)}: {sum(result.bytes for result in results):,} bytes{verdict}")


def _page(source: Path, project: ProjectResult) -> bytes:
    from passopt.driver.report import render_report  # jinja2 loads only when it is asked for

    return render_report(str(source), project)


def _print_functions(result: Result) -> None:
    shown = [each for each in result.functions if each.saved > 0 and each.bytes][:_TABLE_ROWS]
    shown += [each for each in result.functions if each.put_back and each not in shown][:_TABLE_ROWS]
    rows: list[tuple[str, int, int, int, str]] = [
        (
            printable(demangle(each.name), _NAME_WIDTH),
            *(each.baseline_bytes, each.bytes, each.saved),
            printable(each.summary, _PASSES_WIDTH),
        )
        for each in shown
    ]
    # Inlining moves bytes between functions, so the rows must add up to the object or they would flatter it.
    before = result.baseline_bytes - sum(each.baseline_bytes for each in shown)
    after = result.bytes - sum(each.bytes for each in shown)
    rows.append(("(other functions, and data)", before, after, before - after, ""))
    print_table(("function", "baseline", "bytes", "saved", "passes"), rows, ("left", "right", "right", "right", "left"))
    print()


def _print_files(project: ProjectResult) -> None:
    rows = [
        (printable(name), each.baseline_bytes, each.bytes, each.saved, f"{each.gain:.1%}")
        for name, each in project.done[:_TABLE_ROWS]
    ]
    print_table(("file", "baseline", "bytes", "saved", "gain"), rows, ("left", "right", "right", "right", "right"))
    kept = sum(bool(each.fallback) for _, each in project.done)
    print(f"\n{len(project.done) - kept} smaller, {kept} kept as the baseline, {len(project.failed)} left out")


def _print_total(output: object, result: Result | ProjectResult) -> None:
    gain = result.gain
    change = paint(f"{gain:.2%} smaller", Fore.GREEN) if gain else "the same"
    print(
        f"{printable(output)}: {result.bytes:,} bytes against the baseline's {result.baseline_bytes:,}, {change}"
        f" ({result.tries:,} tries, {result.seconds:.1f} s)"
    )
