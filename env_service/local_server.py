"""`passopt serve` as a child process, which ends when this one does, however this one ends."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from passopt.errors import ServerError

READY = "listening on "
_EXIT_SECONDS = 10


def passopt_command() -> list[str]:
    # -P: a user's own passopt.py in the working folder must not shadow ours.
    return [sys.executable, "-P", "-m", "passopt"]


def passopt_environment() -> dict[str, str]:
    """Return the environment in which `passopt_command` runs this very copy of the code."""
    search_path = os.pathsep.join(filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH"))))
    return os.environ | {"PYTHONPATH": search_path}


def _socket_folder() -> "tempfile.TemporaryDirectory[str]":
    """Return a folder that only this user may enter, short enough for a socket's path of at most 107 bytes."""
    is_short = re.fullmatch(r"[ -~]{1,80}", tempfile.gettempdir())
    return tempfile.TemporaryDirectory(prefix="passopt-", dir=None if is_short else "/tmp")


@contextmanager
def local_server(
    corpus: Sequence[Path | str] = (),
    policy: Path | str | None = None,
    target: str | None = None,
    pipelines: Sequence[str] = (),
    *,
    unchecked_passes: bool = False,
    engine: str | None = None,
    cc: str | None = None,
    jobs: int | None = None,
    objective: str | None = None,
    advisor: str | None = None,
    workloads: Sequence[Path | str] = (),
    profiler: str | None = None,
    noise: Path | str | None = None,
    limits: Sequence[str] = (),
) -> Iterator[str]:
    """Start a server, and yield its address once it is ready: unix:PATH, which no other user can reach.

    Its progress goes to this process's standard error. Each of `limits` is NAME=N.
    Naming `pipelines` implies `unchecked_passes`.
    """
    policy = policy.absolute() if isinstance(policy, Path) else policy  # as text, `fixed` would be the control
    single = {"policy": policy, "target": target, "engine": engine, "cc": cc, "jobs": jobs}
    single |= {"objective": objective, "advisor": advisor, "profiler": profiler, "noise": noise}
    words = [
        *(f"--corpus={path}" for path in corpus),
        *(f"--workloads={path}" for path in workloads),
        "--limit=drain_seconds=0",  # it is stopped only when its one client has no more use for it
        *(f"--limit={limit}" for limit in limits),
        *(f"--pipeline={pipeline}" for pipeline in pipelines),
        *(f"--{name}={value}" for name, value in single.items() if value is not None),
        *(["--unchecked-passes"] if unchecked_passes or pipelines else []),
    ]
    with (
        _socket_folder() as folder,
        subprocess.Popen(
            [*passopt_command(), "serve", f"--listen=unix:{folder}/socket", "--child", *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            errors="replace",
            env=passopt_environment(),
            start_new_session=True,  # Ctrl-C is for the parent, which may still need the server while it saves
        ) as child,
    ):
        assert child.stdin and child.stdout
        try:
            line = child.stdout.readline().strip()
            if not line.startswith(READY):
                raise ServerError(line or f"the server ended with status {child.wait()} before it was ready")
            yield line.removeprefix(READY)
        finally:
            child.terminate()
            try:
                child.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
