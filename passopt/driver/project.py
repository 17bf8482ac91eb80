"""Optimising every file of a compile_commands.json. One that cannot be done is left out, and the rest go on."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import Empty, SimpleQueue

from passopt.compiler.abi import check_same_abi
from passopt.compiler.compile_commands import CompileCommand, read_database
from passopt.compiler.flags import reason_to_decline, without_side_files
from passopt.compiler.toolchain import Toolchain, identify, toolchain_for
from passopt.driver.driver import Driver
from passopt.driver.result import FileResult
from passopt.errors import InputError, PassoptError, ToolchainError
from passopt.plans.plan import Plan, load_plan
from passopt.storage import check_destinations, write_together
from passopt.supervision import POLL_SECONDS


@dataclass(frozen=True)
class ProjectJob:
    """One entry of the project, and where its object and plan go."""

    name: str
    command: CompileCommand
    more_flags: tuple[str, ...]  # the user's, after the entry's own
    output: Path
    plan_in: Path | None
    plan_out: Path | None
    excluded: bool = False


def _own_object(command: CompileCommand) -> Path:
    return command.output or command.directory / f"{command.source.stem}.o"


def _under_common_folder(paths: Sequence[Path]) -> list[Path]:
    root = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(root) for path in paths]


def _distinct(paths: Sequence[Path]) -> list[Path]:
    """Return `paths` with no two alike: where several commands name `a.o`, the second gets `a.2.o`."""
    taken, distinct = set(paths), []
    seen: Counter[Path] = Counter()
    for path in paths:
        seen[path] += 1
        chosen = path
        while seen[path] > 1 and (chosen := path.with_stem(f"{path.stem}.{seen[path]}")) in taken:
            seen[path] += 1
        taken.add(chosen)
        distinct.append(chosen)
    return distinct


def project_jobs(
    database: Path, more_flags: Sequence[str], objects: Path | None, plans_in: Path | None, plans_out: Path | None
) -> tuple[list[ProjectJob], list[FileResult]]:
    """Return what to compile and where it goes, and the entries that cannot be read.

    Objects keep their places relative to each other in the folder `objects`. Without it they replace the build's own.
    """
    commands, bad = read_database(database)
    if not commands:
        raise InputError(f"{database} lists no files")
    own = [_own_object(command) for command in commands]
    places = _distinct(_under_common_folder(own))
    sources = _under_common_folder([command.source for command in commands])
    uses = Counter(sources)
    jobs = [
        ProjectJob(
            name=str(source) if uses[source] == 1 else f"{source} ({place})",
            command=command,
            more_flags=tuple(more_flags),
            output=objects / place if objects else built,
            plan_in=plans_in / f"{place}.plan.json" if plans_in else None,
            plan_out=plans_out / f"{place}.plan.json" if plans_out else None,
        )
        for command, source, built, place in zip(commands, sources, own, places, strict=True)
    ]
    _check_outputs(jobs, database, own if objects else ())
    return jobs, [FileResult(name, error=reason) for name, reason in bad.items()]


def _check_outputs(jobs: Sequence[ProjectJob], database: Path, builds_own: Sequence[Path]) -> None:
    protected = set(map(os.path.realpath, builds_own))
    for job in jobs:
        if os.path.realpath(job.output) in protected:
            raise PassoptError(f"{job.output} is the build's own object: choose another folder, or give --in-place")
    outputs = [path for job in jobs for path in (job.output, job.plan_out) if path]
    inputs = [path for job in jobs for path in (job.command.source, job.plan_in) if path]
    check_destinations(outputs, [database, *inputs], folders_to_come=True)


def _toolchain(job: ProjectJob, driver: Driver, plan: Plan | None) -> Toolchain:
    """Return the entry's own compiler, or the one that was asked for if its objects have the same ABI."""
    command, options = job.command, driver.options
    program, *words = command.compiler
    own = (str(command.directory / program) if os.sep in program else program, *words)
    if options.cc or options.engine == "llvmlite" or (plan and plan.engine == "llvmlite"):
        toolchain = driver.toolchain(plan)
        check_same_abi(own, toolchain.compiler, command, job.more_flags)
        return toolchain
    try:
        compiler = identify(*own)
    except ToolchainError as error:
        raise ToolchainError(f"{error}; --cc names a clang to use in its place") from error
    return toolchain_for(compiler, options.engine)


def _do(job: ProjectJob, driver: Driver) -> FileResult:
    command = job.command
    # The files of -save-temps may lie anywhere in the build, and describe the build's own object.
    flags = [flag for flag in (*command.flags, *job.more_flags) if not flag.startswith(("-save-temps", "--save-temps"))]
    try:
        if reason := reason_to_decline(without_side_files(flags)):
            raise InputError(reason)
        plan = load_plan(job.plan_in) if job.plan_in else None
        result = driver.optimise_source(
            Path(command.spelling or command.source),
            flags,
            plan=plan,
            directory=command.directory,
            toolchain=_toolchain(job, driver, plan),
            side_files=False,
            output=job.output.absolute(),
            excluded=job.excluded,
        )
    except PassoptError as error:
        return FileResult(job.name, error=str(error))
    return FileResult(job.name, str(job.output), result)


def _save(job: ProjectJob, file: FileResult) -> FileResult:
    if not file.result:
        return file
    plans = {job.plan_out: file.result.plan.encode()} if job.plan_out else {}
    try:
        write_together({**plans, **file.result.side_files, job.output: file.result.object_code})
    except PassoptError as error:
        return FileResult(job.name, error=str(error))
    return replace(file, result=replace(file.result, object_code=b"", plan="", side_files={}))


def optimise_project(
    jobs: Sequence[ProjectJob], driver: Driver, on_file: Callable[[], object] = lambda: None
) -> tuple[FileResult, ...]:
    """Return each job's result. An object is written once it is ready, so an interrupted run keeps those it made."""
    if not jobs[0].plan_in:
        driver.proposer  # noqa: B018 (a bad policy is one error, not one for each file)
    files: dict[int, FileResult] = {}
    threads = ThreadPoolExecutor(driver.files_at_once)
    try:
        pending = {threads.submit(_do, job, driver): index for index, job in enumerate(jobs)}
        finished: SimpleQueue[Future[FileResult]] = SimpleQueue()
        for future in pending:
            future.add_done_callback(finished.put)
        while pending:
            # A signal that lands on another thread does not wake this one, which alone can act on it.
            with suppress(Empty):
                index = pending.pop(future := finished.get(timeout=POLL_SECONDS))
                files[index] = _save(jobs[index], future.result())
                on_file()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return tuple(files[index] for index in range(len(jobs)))
