"""Build again and again while bits of the cache flip and processes are killed. Each object must be a clean build's."""

import os
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from signal import SIGHUP, SIGKILL, SIGTERM

import psutil

from cli.drills.findings import Finding, at_least, none_of
from cli.drills.harness import Rig, Started
from cli.drills.samples import MATRIX_PRODUCT
from passopt.compiler.toolchain import find_toolchain
from passopt.objects.object_file import read_object

# One build in so many has its very object damaged; is killed; has a comment edited, so that the kill meets a search.
_FULL_PERIODS, _QUICK_PERIODS = (31, 4, 24), (5, 2, 4)


@cache
def _command() -> tuple[str, ...]:
    return (*find_toolchain().compiler.command, "-Oz", "-c", "mix.c")


@dataclass
class _Builds:
    rig: Rig
    seen: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)

    @property
    def output(self) -> Path:
        return self.rig.folder / "mix.o"

    def flip_bits(self, beside: bytes | None) -> None:
        """Flip a bit in a random file of the cache, and one in each file that holds `beside`."""
        files = sorted(filter(os.path.getsize, filter(Path.is_file, (self.rig.folder / "cache").rglob("*"))))
        aimed = [path for path in files if beside and beside in path.read_bytes()]
        for path in (*aimed, self.rig.random.choice(files)):
            content = bytearray(path.read_bytes())
            content[self.rig.random.randrange(len(content))] ^= 1 << self.rig.random.randrange(8)
            path.write_bytes(content)
            self.seen["bits flipped"] += 1

    def _kill(self, call: Started) -> None:
        """Signal the launcher, one of its processes, or all of them."""
        if family := call.family():
            victims = self.rig.random.choice([family[:1], [self.rig.random.choice(family)], family])
            number = self.rig.random.choice([SIGKILL, SIGKILL, SIGTERM, SIGHUP])
            for victim in victims:
                with suppress(psutil.Error):
                    victim.send_signal(number)
            self.seen["kills"] += 1

    def call(self, kill_after: float | None = None) -> float:
        """Call the launcher once, and return the seconds that it took."""
        began = time.monotonic()
        with ExitStack() as lifelines:
            call = replace(self.rig, lifelines=lifelines, started=[]).start("cc", *_command(), PASSOPT_EFFORT="fast")
            if kill_after is not None:
                with suppress(subprocess.TimeoutExpired):
                    call.process.wait(kill_after)
                self._kill(call)
            call.process.communicate()
        self.seen["warnings"] += (warnings := call.said.count("was damaged"))
        status = call.process.returncode
        if status > 0 or (status and kill_after is None) or len(call.said.splitlines()) > min(warnings, 1):
            self.problems.append(f"exit {status}: {call.last_line}")
        return time.monotonic() - began


def run(rig: Rig) -> list[Finding]:
    builds, wrong = _Builds(rig), []
    rig.write("mix.c", MATRIX_PRODUCT)  # it gains, so the compiler's own object cannot pass for the finished one
    subprocess.run(_command(), cwd=rig.folder, check=True)
    baseline = read_object(builds.output.read_bytes())
    search_seconds, clean, hit_seconds = builds.call(), builds.output.read_bytes(), builds.call()
    count, periods = rig.size(1000, 6), _QUICK_PERIODS if rig.quick else _FULL_PERIODS
    for number in range(count):
        aims, kills, edits = (number % period == 0 for period in periods)
        builds.output.unlink()
        builds.flip_bits(beside=clean if aims else None)
        if edits:
            rig.write("mix.c", f"{MATRIX_PRODUCT}// {number}\n")
        if kills:
            builds.call(kill_after=rig.random.uniform(0, search_seconds if edits else hit_seconds))
        if not builds.output.exists():  # make would take any file for done
            builds.call()
        if builds.output.read_bytes() != clean:
            wrong.append(f"build {number}")
    return [
        Finding("builds", count),
        at_least("bytes that a clean build saves", baseline.size - read_object(clean).size, 1),
        Finding("bits flipped", builds.seen["bits flipped"]),
        at_least("times that damage was found", builds.seen["warnings"], 1),
        at_least("kills", builds.seen["kills"], 1),
        none_of("builds with other bytes than a clean one", wrong),
        none_of("calls that failed, or said more than one warning", builds.problems),
    ]
