"""`passopt difftest`: check that optimised programs do what their baselines do, and need no more."""

import argparse
import sys
from pathlib import Path

import msgspec
from tabulate import tabulate
from tqdm import tqdm

from cli.options import add_options, counted, trained_policy
from cli.output import print_json
from passopt import __version__, catalogue
from passopt.bench.results import Journal
from passopt.cache import cache_key
from passopt.compiler.toolchain import find_toolchain
from passopt.corpus.targets import TARGETS
from passopt.difftest.campaign import Finished, cases, lever_cases, run_cases
from passopt.difftest.programs import REAL_PROGRAMS
from passopt.difftest.trial import TrialOptions, TrialTally
from passopt.engines.pool import available_cores
from passopt.errors import PassoptError
from passopt.objectives.objective import OBJECTIVES
from passopt.policy.network import SPEC_FILE, find_policy, load_policy, shipped_policy
from passopt.policy.proposers import PolicyProposer
from passopt.search.budget import EFFORTS, MAX_BUDGET
from passopt.storage import read_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    count = counted(0, 1_000_000)
    add("--programs", type=count, metavar="N", help="how many Csmith programs (with neither count, 100 of each)")
    add("--lever-programs", type=count, metavar="N", help="how many generated programs that passopt changes")
    add("--real", nargs="*", choices=REAL_PROGRAMS, help="real programs too: those named, or all")
    add(
        "--seed",
        type=counted(0, 1 << 31),
        default=0,
        metavar="N",
        help="the first generated program's seed (default 0)",
    )
    add("--target", nargs="+", choices=TARGETS, default=list(TARGETS), help="the targets, taken in turn")
    add("--budget", type=counted(0, MAX_BUDGET), default=EFFORTS["fast"], metavar="N", help="tries; 0: no search")
    add("--random-builds", type=counted(0, 1000), default=1, metavar="N", help="random builds of each (default 1)")
    add("--objective", choices=OBJECTIVES, default="size", help="whose passes to test (default size)")
    add("--policy", type=trained_policy, metavar="DIR", help="the policy to test (default: shipped)")
    add("--unchecked-pass", action="append", default=[], metavar="PASS", help="also draw this uncatalogued pass")
    add("-o", "--output", type=Path, default=Path("difftest-results"), metavar="DIR", help="where findings are saved")
    add("--resume", action="store_true", help="note each result in DIR, and count those already there as done")
    add_options(parser, "--engine", "--cc", "--jobs", "--json")
    parser.set_defaults(jobs=available_cores())


def _describe(tally: TrialTally, engine: str) -> str:
    rows = [
        (f"programs on the {engine} engine", tally.programs.total()),
        *((f"programs for {target}", count) for target, count in sorted(tally.programs.items())),
        *((f"builds with {origin} plans", count) for origin, count in sorted(tally.builds.items())),
        *((f"programs with {kind}", count) for kind, count in sorted(tally.kinds.items())),
        *((f"changed with {lever}", count) for lever, count in tally.levers.most_common()),
        *((f"skipped, {reason}", count) for reason, count in tally.skipped.most_common()),
        *((f"LLVM failed, {cause}", count) for cause, count in tally.failures.most_common()),
        ("different passes run", len(tally.passes)),
        *((f"runs of the rarest, {name}", count) for name, count in tally.passes.most_common()[-1:]),
        ("mismatches", len(tally.mismatches)),
        *((f"mismatches of {problem}", count) for problem, count in sorted(tally.problems.items())),
    ]
    lines = [tabulate(rows, tablefmt="plain")]
    for kind, findings in (("no object", tally.failed_plans), ("MISMATCH", tally.mismatches)):
        for finding in findings:
            passes = f"with {','.join(finding.passes)}; " if finding.passes else ""
            lines.append(f"{kind}: {finding.problem}; {passes}see {finding.folder}")
    return "\n".join(lines)


def run(arguments: argparse.Namespace) -> int:
    real = [] if arguments.real is None else list(dict.fromkeys(arguments.real or REAL_PROGRAMS))
    targets, counts = list(dict.fromkeys(arguments.target)), (arguments.programs, arguments.lever_programs)
    csmith, lever = (100, 100) if counts == (None, None) else (count or 0 for count in counts)
    wanted = cases(csmith, real, targets, arguments.seed) if arguments.budget or arguments.random_builds else []
    if not (wanted := wanted + lever_cases(lever, targets, arguments.seed)):
        arguments.usage_error("these options leave nothing to test")
    toolchain = find_toolchain(arguments.cc, arguments.engine)
    if arguments.unchecked_pass and toolchain.engine == "llvmlite":
        raise PassoptError("--unchecked-pass needs the libllvm engine")
    if arguments.unchecked_pass and arguments.objective == "speed":
        arguments.usage_error("--unchecked-pass is for size")
    folder = arguments.policy or shipped_policy(arguments.objective)
    proposer = PolicyProposer(load_policy(folder))
    choices = (arguments.budget, arguments.random_builds, tuple(arguments.unchecked_pass), arguments.objective)
    policy = read_bytes(find_policy(folder) / SPEC_FILE) if arguments.budget else b""
    tools = (__version__, toolchain.compiler.identity, toolchain.engine, catalogue.FUNCTION_PASSES)
    settings = cache_key(tools, policy, choices).hex()
    journal = Journal(arguments.output / "results.jsonl", Finished)
    done = {old.case: old.tally for old in journal.read(settings=settings)} if arguments.resume else {}
    total = TrialTally()
    for case in wanted:
        total.add(done.get(case, TrialTally()))
    left = [case for case in wanted if case not in done]
    options = TrialOptions(proposer, arguments.output, *choices, arguments.policy)
    results = run_cases(left, toolchain, options, arguments.jobs)
    try:
        for case, tally in tqdm(results, "testing", len(left), unit="program", disable=None):
            total.add(tally)
            if arguments.resume:
                journal.append(Finished(settings, case, tally))
            for saved in {finding.folder for finding in tally.mismatches}:
                tqdm.write(f"mismatch: see {saved}", sys.stderr)
    finally:  # whatever stops a long campaign, its tallies are not lost
        if arguments.json:
            print_json({"engine": toolchain.engine, **msgspec.to_builtins(total)})
        else:
            print(_describe(total, toolchain.engine))
        sys.stdout.flush()
    if differing := {finding.folder for finding in total.mismatches}:
        raise PassoptError(f"{len(differing)} builds differ from their baselines: see {arguments.output}")
    if not total.builds:
        raise PassoptError("no build could be compared with its baseline")
    return 0
