"""A drill's scratch folder, and the commands that it starts there."""

import os
import random
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from env_service.local_server import READY, passopt_command, passopt_environment
from passopt.errors import PassoptError
from passopt.supervision import kill_on_hang_up

PATIENCE_SECONDS = 600.0  # past this, whatever a drill waits for has hung
_MARK = "PASSOPT_DRILL"  # in the environment of all that a command starts, even of what has lost its parent


def wait_until(condition: Callable[[], object], what: str, pause: float = 0.05) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise PassoptError(f"the drill waited {PATIENCE_SECONDS:.0f} s in vain for {what}")
        time.sleep(pause)


@dataclass(frozen=True)
class Started:
    process: subprocess.Popen[bytes]
    errors: Path
    strangers: set[int]  # processes from before its start, which need no look

    @property
    def said(self) -> str:
        return self.errors.read_text(errors="replace")

    @property
    def last_line(self) -> str:
        return self.said.strip().rpartition("\n")[2]

    def wait_until(self, condition: Callable[[], object], what: str, pause: float = 0.05) -> None:
        wait_until(lambda: self.process.poll() is not None or condition(), what, pause)
        if self.process.returncode is not None:
            raise PassoptError(f"a command ended before {what}: {self.last_line}")

    def status(self) -> int:
        wait_until(lambda: self.process.poll() is not None, "a command's end")
        return self.process.returncode

    def family(self, word: str = "") -> list[psutil.Process]:
        """Its living processes, or those with `word` on their command line."""
        found, living = [], set(psutil.pids())
        self.strangers.intersection_update(living)
        for pid in sorted(living - self.strangers):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.environ().get(_MARK) == str(self.errors) and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def memory(self) -> int:
        """The family's own resident bytes. A share of mapped libraries would move with what else the machine runs."""
        total = 0
        for member in self.family():
            with suppress(psutil.Error):
                usage = member.memory_info()
                total += usage.rss - usage.shared
        return total

    def cpu_seconds(self) -> float:
        """Of the whole family, with those that have ended."""
        total = 0.0
        for member in self.family():
            with suppress(psutil.Error):
                total += sum(member.cpu_times()[:4])
        return total

    def kill(self) -> None:
        """The command's own process alone."""
        self.process.kill()
        self.process.communicate()


@dataclass(frozen=True)
class Server(Started):
    address: str
    metrics_url: str

    def metric(self, name: str) -> float:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.metrics_url) as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)


@dataclass
class Rig:
    folder: Path
    seed: int
    quick: bool
    corpus: Path | None
    lifelines: ExitStack
    started: list[Started] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.random = random.Random(self.seed)

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def write(self, name: str, text: str) -> Path:
        (path := self.folder / name).write_text(text)
        return path

    def start(self, *words: object, prefix: Sequence[str] = (), **variables: str) -> Started:
        errors, strangers = self.folder / f"command-{len(self.started)}.log", set(psutil.pids())
        own = {"PASSOPT_CACHE_DIR": str(self.folder / "cache"), "TMPDIR": str(self.folder), "PASSOPT_SERVER": ""}
        theirs, ours = os.pipe()  # so that a drill that is killed takes its commands along
        self.lifelines.callback(os.close, ours)
        with errors.open("wb") as log, open(theirs, "rb"):
            process = subprocess.Popen(
                [*prefix, *passopt_command(), *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.folder,
                env=passopt_environment() | own | {_MARK: str(errors)} | variables,
                pass_fds=[theirs],
            )
            kill_on_hang_up(theirs, process.pid)
        self.started.append(Started(process, errors, strangers))
        return self.started[-1]

    def serve(self, *words: object, listen: str = "127.0.0.1:0") -> Server:
        started = self.start("serve", f"--listen={listen}", "--metrics=127.0.0.1:0", *words)
        assert started.process.stdout
        address, metrics = (started.process.stdout.readline().decode().strip() for _ in range(2))
        if not address.startswith(READY):
            raise PassoptError(f"the drill's server did not start: {started.last_line}")
        return Server(**vars(started), address=address.removeprefix(READY), metrics_url=metrics.rpartition(" ")[2])


@contextmanager
def new_rig(seed: int, quick: bool, corpus: Path | None) -> Iterator[Rig]:
    with (
        tempfile.TemporaryDirectory(prefix="passopt-drill-", ignore_cleanup_errors=True) as scratch,
        ExitStack() as lifelines,
    ):
        rig = Rig(Path(os.path.realpath(scratch)), seed, quick, corpus and corpus.resolve(), lifelines)
        try:
            yield rig
        finally:
            for started in rig.started:
                for member in started.family():
                    with suppress(psutil.Error):
                        member.kill()
                started.process.wait()
