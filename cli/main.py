"""The `passopt` command: find the subcommand, run it, and turn errors into exit codes."""

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every call of a build
if TYPE_CHECKING:
    from passopt.driver.shared_server import PlanReply, PlanRequest

# Each is a module with `add_arguments(parser)` and `run(arguments) -> int`, imported only when it is asked for.
COMMANDS = {
    "cc": "run in front of the compiler in a build",
    "cargo": "run cargo, and make the Rust programs that it builds smaller",
    "infer": "make one file, or a whole project, smaller",
    "tune": "make a program faster on your workload",
    "noise": "measure how much each workload's time varies on this machine",
    "stats": "show the bytes saved, cache hits and fallbacks of cc",
    "bisect": "find the function and pass that make a test fail",
    "doctor": "list the compilers and engines found, and what to install",
    "adapt": "fit a policy to your own code, in a few minutes",
    "train": "train or evaluate a policy",
    "combine": "put trained advisors into a policy",
    "serve": "run the gRPC services",
    "corpus": "build, split and describe a corpus",
    "mine": "search a corpus for actions and for examples to clone",
    "metatrain": "train a starting policy for adapt, with MAML",
    "portfolio": "train policies that together suit every family of programs",
    "bench": "measure gains and costs beside their controls",
    "difftest": "check that optimised programs print what the baseline prints",
    "drill": "inject faults, and check that passopt survives them",
    "completion": "print a script that completes passopt's words in a shell",
}
_TAKE_COMPILER_FLAGS = ("infer", "tune", "adapt", "corpus")
_LONGEST_ERROR = 2000


def configure_grpc() -> None:
    """Set the variables that gRPC reads when it is first imported."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would log what we report in one line
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # every child runs another program at once


def ask_server(request: "PlanRequest") -> "PlanReply":
    """Ask a shared server for a plan, for `infer` or `cc`. gRPC is loaded only now."""
    configure_grpc()
    from env_service.sequence.plan_client import ask_for_plan

    return ask_for_plan(request)


def _run(words: list[str]) -> int:
    import argparse
    import importlib

    from passopt import __version__
    from passopt.errors import tidy_python_warnings

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # before NumPy loads: idle threads would spin beside LLVM
    tidy_python_warnings()
    about = "A learned LLVM pass order for each function: smaller than clang -Oz, or faster than -O3."
    parser = argparse.ArgumentParser(prog="passopt", description=about)
    parser.add_argument("--version", action="version", version=f"passopt {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    flags: list[str] = []
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run, usage_error=command.error)
            if name in _TAKE_COMPILER_FLAGS and "--" in words:
                words, flags = words[: words.index("--")], words[words.index("--") + 1 :]
    arguments = parser.parse_args(words, argparse.Namespace(flags=flags, parser=parser, commands=commands.choices))
    return int(arguments.run(arguments))


def _refuse_platform(words: list[str]) -> int:
    """Say that this system is not supported. A build goes on, with the compiler alone."""
    import shutil
    import subprocess

    print(f"passopt: it runs on Linux only, and this is {sys.platform}", file=sys.stderr)
    return subprocess.call(words[1:]) if words[:1] == ["cc"] and words[1:] and shutil.which(words[1]) else 1


def main(words: list[str] | None = None) -> int:
    from passopt.errors import PassoptError

    is_whole_process = words is None
    words = sys.argv[1:] if words is None else words
    if sys.platform != "linux":
        return _refuse_platform(words)
    try:
        # The compiler's words are not ours to parse, and a build pays for every import.
        # ccache looks each word of CCACHE_PREFIX up on the PATH, so `cc` comes as /usr/bin/cc.
        if words[1:] and os.path.basename(words[0]) == "cc" and not words[1].startswith("-"):
            from passopt.launcher.launch import launch

            return launch(words[1:], ask_server)
        if words[1:] and words[0] == "cargo" and words[1] not in ("-h", "--help"):
            from passopt.launcher.cargo.command import run_cargo

            return run_cargo(words[1:])
        if words and words[0] not in COMMANDS and words[0][:1] != "-" and "PASSOPT_CARGO" in os.environ:
            from passopt.launcher.cargo.wrapper import wrap  # cargo calls us in front of rustc

            return wrap(words, ask_server)
        if words and words[0] not in COMMANDS:  # sccache takes passopt for a compiler, and probes it
            from passopt.compiler.caches import refuse_behind_a_cache

            refuse_behind_a_cache()
        if is_whole_process:
            from signal import SIGHUP, SIGTERM

            from passopt.termination import clean_up_on

            clean_up_on(SIGTERM, SIGHUP)
        return _run(words)
    except PassoptError as error:
        line = " ".join(str(error).splitlines())  # it may quote any amount of a user's text
        print(f"passopt: {line if len(line) <= _LONGEST_ERROR else f'{line[:700]} ... {line[-200:]}'}", file=sys.stderr)
        return 1
    except OSError as error:  # such as a full disk under a scratch file
        print(f"passopt: {error.strerror or error}{f': {error.filename}' if error.filename else ''}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        if words[:1] in (["cc"], ["cargo"]):  # a shell script stops only if its command dies of the signal
            from signal import SIGINT

            from passopt.termination import die_of

            die_of(SIGINT)
        return 130


if __name__ == "__main__":
    sys.exit(main())
