"""passopt metatrain: make a start for `passopt adapt` with MAML, and compare it with plain fine-tuning."""

import argparse
from pathlib import Path

from cli.options import add_options, counted, trained_policy
from cli.output import print_json, print_table, printable
from passopt.compiler.toolchain import find_toolchain
from passopt.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpus", type=Path, metavar="CORPUS", help="a folder that `passopt corpus` built")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder for the policy")
    add("--policy", type=trained_policy, metavar="DIR", help="the policy to start from (default: shipped)")
    add("--targets", nargs="+", default=[], metavar="NAME", help="as the corpus names them (default: all)")
    add("--functions", type=counted(2, 10_000), default=40, metavar="N", help="in each task (default: 40)")
    add("--updates", type=counted(1, 10**6), default=40, metavar="N", help="outer updates (default: 40)")
    add("--seed", type=counted(0, 2**32 - 1), default=0, metavar="N")
    add_options(parser, "--engine", "--cc", "--jobs", "--json")


def run(arguments: argparse.Namespace) -> int:
    import msgspec
    from tqdm import tqdm

    from passopt.adaptation.choices import compare_starts, gather_choices, task_evaluators
    from passopt.corpus.store import Corpus
    from passopt.engines.pool import EnginePool
    from passopt.mining.evaluator import tries_cache
    from passopt.policy.network import SPEC_FILE, load_policy
    from passopt.storage import check_destinations

    check_destinations([arguments.output / SPEC_FILE], [], folders_to_come=True)
    corpus, policy, seed = Corpus.open(arguments.corpus), load_policy(arguments.policy), arguments.seed
    if policy.objective != "size":
        raise InputError(f"metatrain is for size, not for a policy for {policy.objective[:40]!r}")
    toolchain = find_toolchain(arguments.cc, arguments.engine)
    with EnginePool(toolchain.library, arguments.jobs, cache=tries_cache()) as pool:
        training, development = (
            list(task_evaluators(corpus, entries, toolchain.compiler, pool, arguments.functions, seed).values())
            for split in ("training", "development")
            for entries in [[e for e in corpus.entries(split) if e.target in (arguments.targets or [e.target])]]
        )
        if not training:
            raise InputError(f"no project of {corpus.folder} has {arguments.functions} training functions for a target")
        tasks = [gather_choices(policy, probes, pool, seed) for probes in tqdm(training, "tasks", disable=None)]

        from ppo.adaptation import fine_tuned, meta_trained  # TensorFlow is slow to load

        starts = {"fine-tuning": policy, "maml": meta_trained(policy, tasks, arguments.updates, seed)}
        starts["maml"].save(arguments.output)
        gains = compare_starts(starts, development, fine_tuned, pool, seed) if development else {}
    if arguments.json:
        counts = {"tasks": len(tasks), "development_tasks": len(development)}
        print_json({"policy": str(arguments.output), **counts, "gains": msgspec.to_builtins(gains)})
        return 0
    print(f"wrote a policy meta-trained on {len(tasks)} tasks to {printable(arguments.output)}")
    if gains:
        print(f"gain over the stock passes on {len(development)} development tasks, before and after adapting:")
        rows = [(name, f"{each.before:.2%}", f"{each.after:.2%}") for name, each in gains.items()]
        print_table(("method", "before", "after"), rows, ("left", "right", "right"))
    return 0
