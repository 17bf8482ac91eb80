"""passopt corpus: build, split and describe a corpus."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from passopt.compiler.toolchain import ENGINES, find_toolchain
from passopt.errors import InputError

if TYPE_CHECKING:
    from passopt.corpus.store import Corpus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Compiler flags for the PATHs go after --."
    add, job = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    add("paths", type=Path, nargs="*", metavar="PATH", help="a file, a folder or compile_commands.json (the standard)")
    job.add_argument("-o", "--output", type=Path, metavar="DIR", help="build the corpus here")
    job.add_argument("--describe", type=Path, metavar="DIR", help="count the functions of a built corpus")
    add("--target", metavar="TRIPLE", help="the machine to compile for")
    add("--engine", choices=ENGINES, default="auto")
    add("--cc", metavar="PATH", help="the clang to use, and so the LLVM")
    add("--jobs", type=int, metavar="N", help="compile workers (one for each core)")
    add("--json", action="store_true")


def _build(arguments: argparse.Namespace) -> "tuple[Corpus, dict[str, str]]":
    from passopt.corpus.build import build_corpus, standard_sources
    from passopt.corpus.sources import build_user_corpus, built_folder, target_name, user_sources, warn_of_failures
    from passopt.engines.pool import EnginePool

    if built := next(filter(built_folder, arguments.paths), None):
        raise InputError(f"{built} is a built corpus already: --corpus takes several")
    toolchain = find_toolchain(arguments.cc, arguments.engine)
    with EnginePool(toolchain.library, arguments.jobs) as pool:
        if arguments.paths:
            sources = user_sources(arguments.paths, arguments.target, arguments.flags)
            return build_user_corpus(sources, arguments.output, toolchain.compiler, pool)
        sources = [s for s in standard_sources() if not arguments.target or s.target == target_name(arguments.target)]
        if not sources:
            raise InputError(f"the standard corpus has no code for {arguments.target}")
        corpus, failures = build_corpus(sources, arguments.output, toolchain.compiler, pool)
    warn_of_failures(failures)
    return corpus, failures


def run(arguments: argparse.Namespace) -> int:
    import msgspec

    from passopt.corpus.store import Corpus
    from passopt.corpus.summary import summarise, summary_table

    if arguments.describe and (arguments.paths or arguments.target):
        arguments.usage_error("--describe takes no PATH and no --target")
    if arguments.flags and not arguments.paths:
        arguments.usage_error("compiler flags need a PATH")
    if arguments.jobs is not None and arguments.jobs < 1:
        arguments.usage_error("--jobs must be at least 1")
    corpus, failures = (Corpus.open(arguments.describe), {}) if arguments.describe else _build(arguments)
    summary = summarise(corpus)
    if arguments.json:
        print(json.dumps(msgspec.to_builtins(summary) | {"left_out": failures}, indent=1))
    else:
        print(summary_table(summary))
    return 0
