"""What every drill uses: its scratch folder, the commands that it starts there, and the figures that it reports."""

import random
import signal
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from cli.drills.samples import small_functions
from env_service.client import Client, StatusError
from env_service.local_server import READY, passopt_command, passopt_environment
from passopt.compiler.toolchain import find_toolchain
from passopt.errors import PassoptError
from passopt.supervision import TiedProcess

PATIENCE_SECONDS = 600.0  # past this, whatever a drill waits for has hung
_MARK = "PASSOPT_DRILL"  # in the environment of all that a command starts, even of what has lost its parent


@dataclass(frozen=True)
class Figure:
    """One line of a drill's report, and whether it is within its bound."""

    name: str
    value: float | str
    bound: str = ""  # empty for a figure that is only reported
    holds: bool = True
    timed: bool = False  # it means something only at full size, on a machine that does nothing else


def at_most(name: str, value: float, bound: float, timed: bool = False) -> Figure:
    return Figure(name, round(value, 3), f"at most {bound:g}", value <= bound, timed)


def at_least(name: str, value: float, bound: float, timed: bool = False) -> Figure:
    return Figure(name, round(value, 3), f"at least {bound:g}", value >= bound, timed)


def none_of(name: str, problems: list[str]) -> Figure:
    return Figure(name, f"{len(problems)}, the first: {problems[0][:300]}" if problems else 0, "0", not problems)


def wait_until(condition: Callable[[], object], what: str, pause: float = 0.05) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise PassoptError(f"the drill waited {PATIENCE_SECONDS:.0f} s in vain for {what}")
        time.sleep(pause)


@contextmanager
def sampling(read: Callable[[], float], pause: float) -> Iterator[list[float]]:
    """Call `read` on another thread for as long as the block runs, and collect its results in the yielded list."""
    samples, done = [read()], threading.Event()

    def sample() -> None:
        while not done.wait(pause):
            samples.append(read())

    with ThreadPoolExecutor(1) as thread:
        sampler = thread.submit(sample)
        try:
            yield samples
        finally:
            done.set()
        sampler.result()


def send_signal(processes: Iterable[psutil.Process], number: int = signal.SIGKILL) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


@dataclass(frozen=True)
class Command:
    """A passopt command that a drill has started. Its family is its own process and all that this has started."""

    process: TiedProcess  # so it ends even if the drill is killed
    log_file: Path  # its standard error
    older_pids: set[int]  # these cannot be of its family

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    @property
    def last_line(self) -> str:
        return self.log.strip().rpartition("\n")[2]

    def wait_until(self, condition: Callable[[], object], what: str, pause: float = 0.05) -> None:
        """Wait for `condition`, and raise an error if the command ends first."""
        wait_until(lambda: self.process.poll() is not None or condition(), what, pause)
        if self.process.returncode is not None:
            raise PassoptError(f"a command ended before {what}: {self.last_line}")

    def wait(self) -> int:
        """Wait for the command to end, and return its exit status."""
        wait_until(lambda: self.process.poll() is not None, "a command's end", pause=0.005)
        if not self.process.lifeline.closed:
            self.process.__exit__(None, None, None)  # it closes the pipes, of which a drill may open thousands
        return self.process.returncode

    def kill(self) -> None:
        """Kill the command's own process with -9, and none of its children."""
        self.process.kill()
        self.wait()

    def family(self, word: str = "") -> list[psutil.Process]:
        """Return the family's living processes, or those with `word` on their command line."""
        found, living = [], set(psutil.pids())
        self.older_pids.intersection_update(living)
        for pid in sorted(living - self.older_pids):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.environ().get(_MARK) == str(self.log_file) and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def _total(self, read: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for member in self.family():
            with suppress(psutil.Error):
                total += read(member)
        return total

    def megabytes(self) -> float:
        """Return the family's resident MiB. Mapped libraries are left out, since other programs share them."""
        return self._total(lambda member: (usage := member.memory_info()).rss - usage.shared) / (1 << 20)

    def cpu_seconds(self) -> float:
        """Return the family's CPU time, with that of members that have ended."""
        return self._total(lambda member: sum(member.cpu_times()[:4]))


@dataclass(frozen=True)
class ServeCommand(Command):
    """A running `passopt serve`, with a client that is connected to it."""

    client: Client
    metrics_url: str

    def metric(self, name: str) -> float:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.metrics_url) as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def run_clients(self, job: Callable[[Client, int], object], clients: int, seeds: Iterator[int]) -> list[str]:
        """Run `job` for each seed, on that many clients at once. Return the errors, each of which stops its client."""

        def work(_: int) -> str:
            try:
                with Client(self.client.address) as client:
                    for seed in seeds:
                        job(client, seed)
            except StatusError as error:
                return str(error)
            return ""

        with ThreadPoolExecutor(clients) as threads:
            return list(filter(None, threads.map(work, range(clients))))


class Harness(ExitStack):
    """A drill's scratch folder and settings. Closing it kills all that the drill started, and removes the folder."""

    def __init__(self, seed: int, quick: bool, corpus: Path | None) -> None:
        super().__init__()
        self.seed, self.random, self.quick, self.corpus = seed, random.Random(seed), quick, corpus and corpus.resolve()
        self.compiler, self._commands = find_toolchain().compiler.command, 0
        scratch = tempfile.TemporaryDirectory(prefix="passopt-drill-", ignore_cleanup_errors=True)
        self.folder = Path(self.enter_context(scratch)).resolve()

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def write(self, name: str, text: str) -> Path:
        (path := self.folder / name).write_text(text)
        return path

    @cached_property
    def corpus_flag(self) -> str:
        """The flag for the user's corpus, or else for small functions, on which little time is spent inside LLVM."""
        return f"--corpus={self.corpus or self.write('small.c', small_functions(self.size(100, 12)))}"

    def compile(self, *words: str | Path) -> bytes:
        """Run the compiler alone in the folder, and return its standard output."""
        return subprocess.run([*self.compiler, *words], cwd=self.folder, stdout=subprocess.PIPE, check=True).stdout

    def ir_of(self, source: str, *flags: str) -> bytes:
        """Return the IR of C source for -Oz, before any pass. `flags` has -S for text or -c for bitcode."""
        return self.compile(
            "-Oz", *flags, "-emit-llvm", "-Xclang", "-disable-llvm-passes", self.write("ir.c", source), "-o-"
        )

    def start(self, *words: object, prefix: Sequence[str] = (), **variables: str) -> Command:
        """Start `passopt WORDS` in the folder, behind the command `prefix` and with more environment `variables`."""
        self._commands += 1
        log_file, older_pids = self.folder / f"command-{self._commands}.log", set(psutil.pids())
        own = {"PASSOPT_CACHE_DIR": str(self.folder / "cache"), "TMPDIR": str(self.folder), "PASSOPT_SERVER": ""}
        with log_file.open("wb") as log:
            process = TiedProcess(
                [*prefix, *passopt_command(), *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.folder,
                env=passopt_environment() | own | {_MARK: str(log_file)} | variables,
            )
        command = Command(process, log_file, older_pids)
        self.callback(command.kill)
        self.callback(lambda: send_signal(command.family()))
        return command

    def launch(self, source: Path, prefix: Sequence[str] = (), **variables: str) -> Command:
        """Start `passopt cc` on a source file, at -Oz."""
        return self.start("cc", *self.compiler, "-Oz", "-c", source.name, prefix=prefix, **variables)

    def serve(self, *words: object, listen: str = "127.0.0.1:0") -> ServeCommand:
        """Start `passopt serve`, and wait until it listens."""
        command = self.start("serve", f"--listen={listen}", "--metrics=127.0.0.1:0", *words)
        assert command.process.stdout
        address, metrics = (command.process.stdout.readline().decode().strip() for _ in range(2))
        if not address.startswith(READY):
            raise PassoptError(f"the drill's server did not start: {command.last_line}")
        client = self.enter_context(Client(address.removeprefix(READY)))
        return ServeCommand(**vars(command), client=client, metrics_url=metrics.rpartition(" ")[2])
