"""`passopt bench`: measure gains and costs beside their controls."""

import importlib.util
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from cli.options import add_options, counted, measured, trained_policy
from cli.output import print_json
from passopt.bench.builds.platforms import MODES
from passopt.bench.comparisons import METHODS
from passopt.bench.results import Report
from passopt.bench.tuning import TUNINGS
from passopt.compiler.toolchain import find_toolchain
from passopt.corpus.projects import SPLITS
from passopt.corpus.targets import TARGETS
from passopt.engines.pool import available_cores
from passopt.errors import InputError, ToolchainError
from passopt.policy.network import find_policy, load_policy, shipped_policy
from passopt.search.budget import EFFORTS, MAX_BUDGET
from passopt.storage import write_atomically, write_json
from ppo.config import VARIANTS

if TYPE_CHECKING:
    from passopt.bench.speed_subjects import SpeedBenchmark
    from passopt.bench.subjects import Benchmark

_SPEED_SUBJECTS = ("tune", "tune-cost", "predictions", "profilers", "false-wins")
_SIZE_SUBJECTS = ("gains", "ablation", "checks", "speed", "scaling", "builds", "link-scaling", "launcher", "script")
_SUBJECTS = (
    *_SPEED_SUBJECTS,
    *_SIZE_SUBJECTS,
    "keep-speed",
    "rust",
    "webassembly",
    "learners",
    "intake",
    "environment",
    "adapt",
)
_OWN_SPLITS = {
    "learners": "development",
    "profilers": "development",
    "tune-cost": "development",
    "environment": "training",
}
_REPORT_VERSION = 1


def subject(text: str) -> str:
    if text not in _SUBJECTS:
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(_SUBJECTS)}")
    return text


def effort(text: str) -> int:
    return EFFORTS.get(text) or counted(1, MAX_BUDGET)(text)


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Results are kept in DIR as they come: a stopped run goes on where it was, and partial runs add up."
    add = parser.add_argument
    add("subjects", nargs="*", type=subject, metavar="SUBJECT", help=f"{', '.join(_SUBJECTS)} (default: all)")
    add("-o", "--output", type=Path, default=Path("bench-results"), metavar="DIR", help="where results are kept")
    add("--corpus", type=Path, metavar="DIR", help="the corpus to search and to train on (default: the standard one)")
    add("--split", choices=SPLITS, default="validation", help="the split to measure (default: validation)")
    add("--targets", nargs="+", choices=TARGETS, default=list(TARGETS), help="speed and learners use the first")
    add("--projects", nargs="+", default=[], metavar="NAME", help="measure only these projects")
    add("--files", nargs="+", default=[], metavar="GLOB", help="measure only these files, named as in their projects")
    add("--efforts", nargs="+", type=effort, default=[], metavar="EFFORT", help=f"{', '.join(EFFORTS)} or a budget")
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="the methods that gains compares")
    add("--seeds", type=counted(1, 100), default=3, metavar="N", help="use seeds 0 to N-1 (default: 3)")
    add("--functions", type=counted(3, 10_000), default=150, metavar="N", help="the size of scaling's smaller file")
    add("--modes", nargs="+", choices=MODES, default=[], help="of LTO (default: full, and for builds thin too)")
    add(
        "--kilobytes",
        nargs="+",
        type=counted(1, 16_384),
        default=[64, 256, 1024],
        metavar="N",
        help="link-scaling's sizes",
    )
    add("--learners", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="the learners to compare")
    add("--steps", type=counted(16, 10**9), default=3000, metavar="N", help="each learner's steps (default: 3000)")
    add("--minutes", type=measured(0.001, 1440), default=10.0, metavar="N", help="CPU time to adapt (default: 10)")
    add("--workloads", nargs="+", default=[], metavar="NAME", help="run only these workloads")
    add("--candidates", type=counted(1, 100_000), default=100, metavar="N", help="tune's budget (default: 100)")
    add("--tunings", nargs="+", choices=TUNINGS, default=TUNINGS, help="the methods that tune compares")
    add("--speed-policy", type=trained_policy, metavar="DIR", help="the speed policy (default: shipped)")
    add("--policy", type=trained_policy, metavar="DIR", help="a policy or a training run (default: shipped)")
    add("--cached", action="store_true", help="share compiles among searches: same results, no CPU times")
    add("--report-only", action="store_true", help="measure nothing, and report what DIR has")
    add_options(parser, "--engine", "--cc", "--jobs", "--json")
    parser.set_defaults(jobs=available_cores())


def _methods(arguments: Namespace, subjects: list[str]) -> tuple[str, ...]:
    methods = tuple(dict.fromkeys(arguments.methods))
    needed = "opentuner" in methods and "gains" in subjects and not arguments.report_only
    if needed and not importlib.util.find_spec("opentuner"):
        warnings.warn("OpenTuner is not installed, so its row is left out: pip install opentuner", stacklevel=1)
        return tuple(method for method in methods if method != "opentuner")
    return methods


def _report(name: str, benchmark: "Benchmark", speed: "SpeedBenchmark", arguments: Namespace) -> Report | None:
    """Measure one subject. Those that train live in ppo/, which passopt/ may not import."""
    if name == "learners":
        from ppo.bench.learners import compare_learners

        return compare_learners(benchmark, list(dict.fromkeys(arguments.learners)), arguments.steps, arguments.cc)
    if name == "intake":
        from ppo.bench.intake import intake_report

        return intake_report(benchmark)
    if name == "environment":
        from env_service.bench import environment_report

        return environment_report(benchmark, arguments.engine, arguments.cc)
    if name == "builds":
        from passopt.bench.builds.report import builds_report

        return builds_report(benchmark, arguments.modes)
    if name == "link-scaling":
        from passopt.bench.builds.report import link_scaling_report

        return link_scaling_report(benchmark, arguments.modes, arguments.kilobytes)
    if name == "rust":
        from passopt.bench.rust import rust_report

        return rust_report(benchmark)
    if name == "script":
        from passopt.bench.scripts import script_report

        return script_report(benchmark)
    if name == "webassembly":
        from passopt.bench.webassembly import webassembly_report

        return webassembly_report(benchmark)
    if name == "keep-speed":
        from passopt.bench.keep_speed import keep_speed_report

        return keep_speed_report(benchmark, arguments.workloads)
    if name == "tune":
        from passopt.bench.tuning.gains import tune_report

        return tune_report(benchmark, arguments.workloads, arguments.tunings, arguments.candidates, speed.policy_folder)
    if name == "tune-cost":
        from passopt.bench.tuning.costs import costs_report

        return costs_report(benchmark, arguments.workloads, arguments.candidates, speed.policy_folder)
    if name == "adapt":
        from passopt.bench.subjects import adaptation_report

        return adaptation_report(benchmark, arguments.minutes)
    report: Report | None = getattr(speed if name in _SPEED_SUBJECTS else benchmark, name.replace("-", "_"))()
    return report


def run(arguments: Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("matplotlib", "psutil"))):
        raise ToolchainError("passopt bench needs more packages: pip install matplotlib psutil")
    from passopt.bench.searches import Selection
    from passopt.bench.speed_subjects import SpeedBenchmark
    from passopt.bench.subjects import Benchmark

    subjects, folder = list(dict.fromkeys(arguments.subjects or _SUBJECTS)), arguments.output
    selection = Selection(
        toolchain=find_toolchain(arguments.cc, arguments.engine),
        policy=load_policy(arguments.policy),
        policy_folder=find_policy(arguments.policy),
        split=arguments.split,
        targets=tuple(dict.fromkeys(arguments.targets)),
        projects=tuple(arguments.projects),
        files=tuple(arguments.files),
    )
    benchmark = Benchmark(
        selection=selection,
        folder=folder,
        methods=_methods(arguments, subjects),
        seeds=arguments.seeds,
        jobs=arguments.jobs,
        functions=arguments.functions,
        budgets=tuple(sorted(set(arguments.efforts))),
        corpus_folder=arguments.corpus,
        cached=arguments.cached,
        measuring=not arguments.report_only,
    )
    speed_policy = arguments.speed_policy or shipped_policy("speed")
    speed = SpeedBenchmark(benchmark, arguments.workloads, arguments.candidates, speed_policy)
    identity = selection.identities["policy"]
    heading = {"version": _REPORT_VERSION, "engine": selection.engine, "policy": identity, "split": selection.split}
    figures = {}
    for name in subjects:
        if not (report := _report(name, benchmark, speed, arguments)):
            continue
        figures[name] = msgspec.to_builtins(report.figures)
        split = _OWN_SPLITS.get(name, selection.split)
        policy = speed.policy if name in _SPEED_SUBJECTS else identity
        text = f"## {name} ({selection.engine}, policy {policy}, {split} split)\n\n{report.markdown}\n"
        write_atomically(folder / f"{name}.md", text.encode())
        write_json(folder / f"{name}.json", {**heading, "policy": policy, "split": split, name: figures[name]})
        if report.plot:
            write_atomically(folder / f"{name}.png", report.plot)
        if not arguments.json:
            print(text, flush=True)
    if not figures:
        raise InputError(f"{folder} has no such results for this policy, engine and split")
    if arguments.json:
        print_json(heading | figures)
    return 0
