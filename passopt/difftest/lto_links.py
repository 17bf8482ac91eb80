"""Linking a lever program with full LTO: by clang alone, and through the launcher as a user's build would."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from passopt.compiler.toolchain import Compiler
from passopt.difftest.execution import call, time_limit
from passopt.difftest.generator.lever_programs import LeverProgram
from passopt.errors import ToolchainError
from passopt.plans.plan import Plan, load_plan

_LAUNCHER = "import sys; from passopt.launcher.launch import launch; sys.exit(launch(sys.argv[1:]))"


def _run(command: Sequence[str | Path], folder: Path, environment: Mapping[str, str] | None = None) -> None:
    if (done := call(command, folder, environment)).returncode:
        raise ToolchainError(f"an LTO build failed: {done.stderr.decode(errors='replace').strip()[-400:]}")


def link_both_ways(
    program: LeverProgram, natives: Sequence[Path], compiler: Compiler, budget: int, policy: Path | None
) -> tuple[Path, Path, list[Plan]]:
    """Return the compiler's image, passopt's, and the plan of the link if there is one. All lie beside the sources."""
    folder, clang = program.driver.parent, (*compiler.command, *program.flags, "-Oz", "-flto")
    _run([*clang, "-c", *program.sources], folder)
    link = [*clang, "-fuse-ld=lld", "-nostdlib", "-static", *(path.name for path in natives)]
    link += [source.with_suffix(".o").name for source in program.sources]
    link += [f"-Wl,{flag}" for flag in (*program.link_flags, "--threads=1", time_limit())]
    _run([*link, "-o", "baseline"], folder)
    (folder / "passopt.toml").write_text("[cache]\nmegabytes = 0\n")  # it also hides any in the folders above
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PASSOPT_")} | {
        "PASSOPT_LIBLLVM": os.environ.get("PASSOPT_LIBLLVM", ""),
        "PASSOPT_BUDGET": str(budget),
        "PASSOPT_POLICY": str(policy.resolve()) if policy else "",
        "PASSOPT_CACHE_DIR": str(folder / "cache"),
        "PASSOPT_PLANS": "record",
        "PASSOPT_PLANS_DIR": str(folder / "plans"),
    }
    _run([sys.executable, "-P", "-c", _LAUNCHER, *link, "-o", "result"], folder, environment)
    return folder / "baseline", folder / "result", list(map(load_plan, folder.glob("plans/result.link.*.json")))
