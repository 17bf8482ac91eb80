"""Real builds through `passopt cc`: linked sizes against the plain build, and the launcher's own costs."""

import json
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from passopt.bench.build_projects import BUILD_PROJECTS, BuildProject, Tree
from passopt.bench.build_trees import timed, tree_pair
from passopt.bench.launcher_costs import LauncherCosts, measure_launcher
from passopt.engines.pool import available_cores
from passopt.objects.object_file import read_object

__all__ = ["Builds", "LauncherCosts", "Link", "ProjectBuild", "measure_builds", "measure_launcher"]


@dataclass(frozen=True)
class Link:
    name: str
    gc_sections: bool
    baseline_bytes: int
    bytes: int
    gain: float


@dataclass(frozen=True)
class ProjectBuild:
    name: str
    language: str
    system: str
    split: str  # "none" if the corpus does not have it
    checks_pass: bool  # its tests or round trips, on every link
    links: tuple[Link, ...]
    baseline_cpu_seconds: float  # of the first build, configuring included
    cpu_seconds: float
    fallbacks: dict[str, int]  # as `passopt stats` counts them


@dataclass(frozen=True)
class Builds:
    effort: str
    projects: tuple[ProjectBuild, ...]
    grown: tuple[str, ...]  # every link that is larger than the plain build's


def _measure(project: BuildProject, plain: Tree, launched: Tree) -> ProjectBuild:
    links, checks, times = [], [], []
    for linker_flags in ("", "-Wl,--gc-sections"):
        for tree in (plain, launched):
            for name in project.links:
                (tree.folder / name).unlink(missing_ok=True)
            times.append(timed(partial(project.build, tree, linker_flags)).cpu_seconds)
        for name in project.links:
            before, after = (read_object((tree.folder / name).read_bytes()).size for tree in (plain, launched))
            links.append(Link(Path(name).name, bool(linker_flags), before, after, 1 - after / before))
        checks.append(project.check(launched, plain))
    stats = json.loads(launched.require(launched.launcher[0], "stats", "--json"))
    described = (project.name, project.language, project.system, project.split)
    return ProjectBuild(*described, all(checks), tuple(links), times[0], times[1], stats["fallbacks"])


def measure_builds(
    effort: str = "default",
    names: Collection[str] = (),
    jobs: int | None = None,
    policy: Path | None = None,
    progress: Callable[[str], None] = lambda name: None,
) -> Builds:
    """Build each project, or those in `names`, with and without the launcher, then link again with --gc-sections."""
    variables = {"PASSOPT_EFFORT": effort, "PASSOPT_POLICY": str(policy.resolve()) if policy else ""}
    projects = []
    with tempfile.TemporaryDirectory(prefix="passopt-builds-") as scratch:
        for project in BUILD_PROJECTS:
            if not names or project.name in names:
                progress(project.name)
                trees = tree_pair(Path(scratch), project.name, jobs or available_cores(), **variables)
                projects.append(_measure(project, *trees))
    grown = (
        f"{project.name}: {link.name}{' with --gc-sections' * link.gc_sections}"
        for project in projects
        for link in project.links
        if link.bytes > link.baseline_bytes
    )
    return Builds(effort, tuple(projects), tuple(grown))
