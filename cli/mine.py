"""passopt mine: search a corpus for actions, and clone a first policy from the results."""

import argparse
import sys
from pathlib import Path

from cli.options import add_options, measured
from passopt.cache import Cache
from passopt.compiler.toolchain import EMBEDDED_LIBRARY, find_toolchain
from passopt.corpus.sampling import TaskSampler
from passopt.corpus.store import Corpus
from passopt.engines.pool import EnginePool
from passopt.mining.examples import Examples, action_examples
from passopt.mining.sequences import mine_sequences, polish
from passopt.policy.actions import ActionSet, action_names

_STARTS, _EMBEDDED_STARTS = 16, 6
_CACHE_BYTES = 20 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", type=Path, help="a folder that `passopt corpus` built")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the folder for the policy")
    parser.add_argument("--scale", type=measured(1e-9, 1000), default=1.0, help="how much to search (default: 1)")
    add_options(parser, "--seed", "--cc", "--jobs")


def run(arguments: argparse.Namespace) -> int:
    def scaled(count: int) -> int:
        return max(2, round(count * arguments.scale))

    corpus, seed = Corpus.open(arguments.corpus), arguments.seed
    toolchain = find_toolchain(arguments.cc, "libllvm")
    cache = Cache(arguments.output / "tries", _CACHE_BYTES)  # an interrupted run replays from it
    with (
        EnginePool(toolchain.library, arguments.jobs, cache=cache) as pool,
        EnginePool(EMBEDDED_LIBRARY, arguments.jobs, cache=cache) as embedded_pool,
    ):
        sampler, embedded_sampler = (
            TaskSampler(corpus, corpus.entries("training"), toolchain.compiler, each) for each in (pool, embedded_pool)
        )
        mined = mine_sequences(sampler, scaled(360), _STARTS, seed)
        starts = polish(mined.starts, sampler, scaled(1100), seed)
        embedded = mine_sequences(embedded_sampler, scaled(70), _EMBEDDED_STARTS, seed)
        actions = ActionSet(action_names([*starts, *embedded.starts], [*mined.fragments, *embedded.fragments[:2]]))
        print(f"mined {len(actions)} actions", file=sys.stderr)
        examples = Examples.of(
            action_examples(sampler, actions, scaled(3200), seed + 1)
            + action_examples(embedded_sampler, actions, scaled(250), seed + 1)
        )

    from ppo.cloning import clone_policy  # TensorFlow is slow to load, and the search above needs its memory

    clone_policy(actions, examples, seed).save(arguments.output)
    print(f"wrote a policy cloned from {len(examples.inputs)} examples to {arguments.output}")
    return 0
