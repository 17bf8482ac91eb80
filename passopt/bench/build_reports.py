"""Keeping and showing the measurements of real builds and of the launcher."""

from collections.abc import Sequence
from dataclasses import dataclass

from passopt.bench.build_projects import BUILD_PROJECTS
from passopt.bench.builds import ProjectBuild, measure_builds
from passopt.bench.launcher_costs import LauncherCosts
from passopt.bench.results import Journal, markdown_table
from passopt.bench.searches import Selection
from passopt.errors import InputError
from passopt.search.budget import EFFORTS


@dataclass(frozen=True)
class BuildRecord:
    policy: str
    effort: str
    project: ProjectBuild


@dataclass(frozen=True)
class LauncherRecord:
    effort: str
    costs: LauncherCosts


def effort_names(budgets: Sequence[int]) -> list[str]:
    names = {budget: name for name, budget in EFFORTS.items()}
    if not names.keys() >= {*budgets}:
        raise InputError(f"builds and launcher take only these efforts: {', '.join(EFFORTS)}")
    return [names[budget] for budget in budgets]


def complete_builds(selection: Selection, efforts: Sequence[str], jobs: int, journal: Journal[BuildRecord]) -> None:
    known, policy = [project.name for project in BUILD_PROJECTS], selection.identities["policy"]
    if not (names := [name for name in known if name in (selection.projects or known)]):
        raise InputError(f"builds has none of those projects: choose from {', '.join(known)}")
    done = {(old.effort, old.project.name) for old in journal.read() if old.policy == policy}
    for effort, name in [(effort, name) for effort in efforts for name in names if (effort, name) not in done]:
        (project,) = measure_builds(effort, [name], jobs, selection.policy_folder).projects
        journal.append(BuildRecord(policy, effort, project))


def build_tables(records: Sequence[BuildRecord]) -> str:
    links = [
        [
            *(record.project.name, record.effort, link.name, "yes" if link.gc_sections else "no"),
            *(f"{link.baseline_bytes:,}", f"{link.bytes:,}", f"{link.gain:.2%}"),
        ]
        for record in records
        for link in record.project.links
    ]
    builds = [
        [
            *((project := record.project).name, record.effort, project.language, project.system, project.split),
            *("pass" if project.checks_pass else "FAIL", sum(project.fallbacks.values())),
            *(f"{project.baseline_cpu_seconds:.1f}", f"{project.cpu_seconds:.1f}"),
        ]
        for record in records
    ]
    link_headers = ("project", "effort", "link", "--gc-sections", "plain bytes", "bytes", "gain")
    build_headers = ("project", "effort", "language", "system", "split", "checks", "fallbacks", "plain CPU s", "CPU s")
    return f"{markdown_table(link_headers, links)}\n\n{markdown_table(build_headers, builds)}"


def launcher_table(record: LauncherRecord) -> str:
    costs = record.costs
    rows = [
        ("CPU added to a call that is passed through", f"{costs.pass_through_seconds * 1e3:.0f} ms"),
        ("the same, in bare starts of Python", f"{costs.pass_through_ratio:.2f}"),
        ("wall-clock time of a cached call, in plain ones", f"{costs.cached_ratio:.2f}"),
        ("CPU time of a replay, in plain calls", f"{costs.replay_ratio:.2f}"),
        ("same bytes from search, cache and replay", "yes" if all(file.same_bytes for file in costs.files) else "NO"),
        *(
            (f"runnable threads under make -j{costs.jobs}, {name}", f"mean {load.mean:.1f}, most {load.most}")
            for name, load in (("plain", costs.plain_load), ("with the launcher", costs.load))
        ),
    ]
    return markdown_table((f"at effort {record.effort}", "measured"), rows)
