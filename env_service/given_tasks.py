"""An episode's function as a message, so that one server's episode can be done again on another."""

from msgspec.structs import replace

from env_service.compile_options import check_target
from env_service.server.confinement import AS_TEXT, QUIET
from env_service.server.inline_assembly import check_assembly
from env_service.v1.environment_pb2 import Task
from passopt.compiler.invocation import run_compiler
from passopt.compiler.toolchain import Compiler
from passopt.engines.interface import Measurement
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError, LimitError
from passopt.levers.codegen_options import check_options
from passopt.plans.task import FunctionTask

MAX_TASK_BYTES = 16 << 20


def task_message(task: FunctionTask) -> Task:
    return Task(
        name=task.name,
        ir=task.slice.bitcode,
        backend=task.slice.backend,
        architecture=task.architecture,
        optimised=task.optimised,
        baseline_code=task.baseline_code,
        frame_limit=task.frame_limit,
        symbols=sorted(task.symbols),
    )


def given_task(message: Task, compiler: Compiler, pool: EnginePool) -> tuple[FunctionTask, Measurement]:
    """The task and its baseline. The features are taken from the IR, so the sender has no say in them."""
    if message.ByteSize() > MAX_TASK_BYTES:
        raise LimitError(f"the task is larger than the limit of {MAX_TASK_BYTES >> 20} MiB")
    check_options(message.backend)
    try:
        check_target(triple := pool.read(message.ir).triple)
        # On the pool's threads, or every call in progress could run a compiler at once.
        printing = pool.threads.submit(
            run_compiler, compiler, (f"--target={triple}", *QUIET, *AS_TEXT), message.ir, "ir"
        )
        check_assembly(printing.result()[0])
        if not (slices := pool.slices(message.ir, [message.name])):
            raise InputError(f"the task's IR does not define {message.name[:80]!r}")
        task = FunctionTask(
            slice=replace(slices[0], bitcode=message.ir, backend=tuple(sorted(set(message.backend)))),
            architecture=message.architecture,
            optimised=message.optimised,
            baseline_code=message.baseline_code,
            frame_limit=message.frame_limit,
            symbols=frozenset(message.symbols),
        )
        return task, pool.attempt(task.slice, task.stock)
    except CompileFailure as failure:
        raise InputError(f"the task does not compile: {failure}") from failure
