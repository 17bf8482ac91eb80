"""What surrounds a tuning's search: opening the program that is to be tuned, and saving the plans that it gets."""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from passopt.compiler.toolchain import Compiler, Toolchain
from passopt.engines.pool import EnginePool
from passopt.errors import PassoptError
from passopt.plans.plan import SpeedPlan
from passopt.tuning.build import Build, SourceBuild
from passopt.tuning.commands import commands_for, record_build
from passopt.tuning.evaluator import ProgramEvaluator
from passopt.tuning.profilers import open_profiler
from passopt.tuning.program import has_lto
from passopt.tuning.project import Project, ProjectBuild
from passopt.tuning.workload import Command, Workload


@contextmanager
def open_evaluator(
    workload: Workload, maker: Toolchain | Command, output: Path, profiler: str = "wall", no_secrets: bool = False
) -> Iterator[ProgramEvaluator]:
    """Give the evaluator of `output`. Its `maker` is a toolchain for the workload's sources, or a build to run here."""
    with ExitStack() as stack:
        open_build: Callable[[Workload, Compiler, EnginePool], Build] = SourceBuild
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="passopt-")))
        if isinstance(maker, Toolchain):
            toolchain = maker
            if has_lto(workload):
                commands = commands_for(workload, toolchain.compiler, output)
                open_build = partial(ProjectBuild, Project(commands, output, scratch, built=False))
        else:
            project = Project(record_build(maker), output, scratch)
            toolchain, open_build = project.toolchain(), partial(ProjectBuild, project)
        opened = open_profiler(profiler, toolchain.compiler)
        pool = stack.enter_context(EnginePool(toolchain.library))
        yield stack.enter_context(ProgramEvaluator(workload, toolchain.compiler, pool, opened, no_secrets, open_build))


def save_plans(build: Build, plans: Mapping[Path, SpeedPlan]) -> list[str]:
    """Write each plan where `passopt cc` will look for it, and return the paths. A failure is a warning."""
    saved = []
    for path, source in dict(zip(build.plan_paths, build.sources, strict=True)).items():
        if path not in plans:
            if path.exists():  # it may serve another program
                warnings.warn(f"{path} is from an earlier tuning, and passopt cc still replays it", stacklevel=1)
            continue
        try:
            path.parent.mkdir(exist_ok=True)
            plans[path].save(path)
            saved.append(str(path))
        except (OSError, PassoptError) as error:
            warnings.warn(f"the plan of {source} was not saved: {error}", stacklevel=1)
    return saved
