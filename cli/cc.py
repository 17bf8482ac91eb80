"""`passopt cc`: its help. A build's calls skip this file, and go from cli/main.py straight to the launcher."""

from argparse import ArgumentParser, Namespace

from cli.main import ask_server
from passopt.launcher.launch import launch


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("compiler", metavar="COMPILER", help="clang, clang++, zig cc or python -m ziglang cc")
    parser.add_argument("words", metavar="ARGS", nargs="...", help="the compiler's own arguments")
    parser.epilog = (
        'Use it as make CC="passopt cc clang", or cmake "-DCMAKE_C_COMPILER_LAUNCHER=passopt;cc". It acts at -Os and '
        "-Oz, and at -O2 and -O3 where `passopt tune` has left a plan. "
        "Set it with passopt.toml, or with PASSOPT_EFFORT, PASSOPT_POLICY, PASSOPT_CACHE_DIR, PASSOPT_PLANS, "
        "PASSOPT_SERVER, PASSOPT_STRICT=1 and PASSOPT_DISABLE=1."
    )


def run(arguments: Namespace) -> int:
    return launch([arguments.compiler, *arguments.words], ask_server)
