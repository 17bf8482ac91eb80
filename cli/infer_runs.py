"""What `passopt infer` writes and prints, for a file and for a project."""

import sys
import time
from argparse import Namespace
from pathlib import Path

from colorama import Fore

from cli.output import paint, print_json, print_table, printable, progress_bar
from passopt.driver.destinations import check_destinations, write_together
from passopt.driver.driver import Optimiser
from passopt.driver.project import Layout, optimise_project, project_jobs
from passopt.driver.result import FileResult, ProjectResult, Result
from passopt.errors import PassoptError
from passopt.objects.demangle import demangle
from passopt.plans.plan import load_plan

_TABLE_ROWS = 12
_NAME_WIDTH = 36
_PASSES_WIDTH = 72


def _naming_the_output(flags: list[str], output: Path) -> list[str]:
    """The compiler writes to a scratch folder, and would name that in a dependency file, and put the file there."""
    driver = {"-MD", "-MMD"}.intersection(flags)
    if not (driver or any(flag.startswith(("-Wp,-MD,", "-Wp,-MMD,")) for flag in flags)):
        return flags
    target = [] if any(flag.startswith(("-MT", "-MQ")) for flag in flags) else ["-MQ", str(output)]
    named = not driver or any(flag.startswith("-MF") for flag in flags)
    return [*flags, *target, *([] if named else ["-MF", str(output.with_suffix(".d"))])]


def run_file(arguments: Namespace, optimiser: Optimiser) -> None:
    source = arguments.input
    output = arguments.output or Path(f"{source.stem}.o")
    outputs = filter(None, (output, arguments.plan_out, arguments.report))
    check_destinations(outputs, filter(None, (source, arguments.plan)))
    plan = load_plan(arguments.plan) if arguments.plan else None
    with progress_bar("tries") as bar:

        def advance(spent: int, allowed: int) -> None:
            bar.total = allowed
            bar.update(spent - bar.n)

        result = optimiser.optimise(source, _naming_the_output(arguments.flags, output), plan=plan, progress=advance)
    contents = {arguments.plan_out: result.plan.encode()} if arguments.plan_out else {}
    if arguments.report:
        whole = ProjectResult((FileResult(str(source), str(output), result),), result.seconds)
        contents[arguments.report] = _page(source, whole)
    write_together({**contents, output: result.object_code})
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


def run_project(arguments: Namespace, optimiser: Optimiser) -> None:
    started = time.monotonic()
    folder = None if arguments.in_place else arguments.output or Path("passopt-out")
    jobs, unread = project_jobs(arguments.input, arguments.flags, Layout(folder, arguments.plan, arguments.plan_out))
    if arguments.report:
        used = [path for job in jobs for path in (job.command.source, job.command.output, job.output) if path]
        check_destinations([arguments.report], [arguments.input, *used], folders_to_come=True)
    with progress_bar("files", len(jobs)) as bar:
        project = ProjectResult((*optimise_project(jobs, optimiser, bar.update), *unread), time.monotonic() - started)
    if not project.done:
        raise PassoptError(f"no file of {arguments.input} could be done: {project.files[0].error}")
    for file in project.failed:
        print(f"passopt: warning: left out {printable(file.name)}: {printable(file.error)}", file=sys.stderr)
    if arguments.report:
        write_together({arguments.report: _page(arguments.input, project)})
    if arguments.json:
        print_json(project.to_dict())
        return
    if any(result.objective == "speed" for _, result in project.done):
        _print_for_speed(folder or "in place", [result for _, result in project.done])
        return
    _print_files(project)
    _print_total(folder or "in place", project)


def _print_for_speed(output: object, results: list[Result]) -> None:
    functions = [each for result in results if not result.fallback for each in result.functions if each.bytes]
    edited = [each for each in functions if each.summary != "stock"][:_TABLE_ROWS]
    if rows := [(printable(demangle(f.name), _NAME_WIDTH), printable(f.summary, _PASSES_WIDTH)) for f in edited]:
        print_table(("function", "passes"), rows, ("left", "left"))
    predicted = any(result.predicted for result in results)
    how = "predicted, not measured: `passopt tune` times one on your workload" if predicted else "one that tune timed"
    print(f"{printable(output)}: {sum(result.bytes for result in results):,} bytes. The plan for speed is {how}")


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
