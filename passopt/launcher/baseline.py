"""Running the user's own command so that its side files appear as usual, but its output does not appear yet.

Were the compiler's object to lie in its place during the search, make would take a killed build for done.
"""

import os
import re
import signal
import subprocess
import tempfile
import tty
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from passopt.compiler.command import arguments_in, last_of
from passopt.compiler.expansion import jobs_in
from passopt.compiler.flags import frame_report_flags
from passopt.compiler.invocation import read_frames, run_program
from passopt.compiler.side_files import SideFiles
from passopt.launcher.calls import INSEPARABLE, Call, Declined
from passopt.launcher.preprocessed import files_named, records_its_run
from passopt.launcher.results import CompilerFailed, rewrite, show
from passopt.storage import stamp, write_atomically
from passopt.supervision import kill_on_hang_up

_RANDOM_PART = re.compile(r"-[0-9a-f]{6}(?=\.[os]$)")  # of a temporary file of the driver's
_CONFIG = re.compile(rb"^Configuration file: (.+)$", re.MULTILINE)

Jobs = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Baseline:
    """What the user's own command wrote, and has yet to print."""

    content: bytes
    status: os.stat_result
    frames: dict[str, int] | None = None
    stdout: bytes = b""
    stderr: bytes = b""
    dependency_file: str = ""
    is_whole: bool = False  # it is known to have done no more than all this
    side_files: dict[str, bytes] = field(default_factory=dict)  # that it wrote to describe its code

    def deliver(self, call: Call, content: bytes | None = None) -> None:
        """Put `content` in the output's place, or else the compiler's own."""
        show(self.stdout, self.stderr)
        # The compiler's time stays, or a source saved during the search would look already built.
        write_atomically(Path(call.output), content or self.content, like=self.status)


@dataclass(frozen=True)
class Redirected:
    """The user's command with its output elsewhere, and all else in its expansion the same."""

    words: list[str]
    jobs: Jobs

    @property
    def dependency_file(self) -> str:
        """The path to which the front end writes its dependencies, or nothing if that is not a file."""
        path = dependency_file_in(self.jobs)
        return "" if path == "-" or os.path.abspath(path).startswith(("/dev/", "/proc/")) else path

    def run(self, *more: str) -> tuple[subprocess.CompletedProcess[bytes], list[str]]:
        """Run the command with `more` flags. Return what it printed, and its side files but the dependency file."""
        named = {path: stamp(path) for job in self.jobs for path in files_named(job)}
        done = run_captured([*self.words, *more])
        return done, [path for path, old in named.items() if stamp(path) != old and os.path.isfile(path)]


def _run(words: list[str], stdout: int | None = None, stderr: tuple[int, int] | None = None) -> tuple[int, bytes]:
    """Return the exit status, and what came through the pipe `stderr`. The command does not outlive this process."""
    theirs, ours = os.pipe()
    os.set_inheritable(theirs, True)
    with (
        open(theirs, "rb"),
        open(ours, "wb"),
        subprocess.Popen(words, stdout=stdout, stderr=stderr and stderr[1], close_fds=False) as process,
    ):
        try:
            kill_on_hang_up(theirs, process.pid)
            said = b""
            if stderr:
                os.close(stderr[1])
                with open(stderr[0], "rb", buffering=0) as pipe, suppress(OSError):  # a terminal ends in an error
                    while more := pipe.read(1 << 16):
                        said += more
            return process.wait(), said
        finally:
            process.terminate()  # so that it removes its own temporary files


def run_as_typed(words: list[str]) -> int:
    """Run a command as the build would have, and return its exit status, which is negative for a signal."""
    return _run(words)[0]


def run_captured(words: list[str]) -> subprocess.CompletedProcess[bytes]:
    """Run a command for what it prints. It sees a terminal if the user has one, and so chooses its own colours."""
    stderr = os.openpty() if os.isatty(2) else os.pipe()
    if os.isatty(stderr[1]):
        tty.setraw(stderr[1])
    with open(os.memfd_create("stdout"), "rb") as stdout:
        status, said = _run(words, stdout.fileno(), stderr)
        stdout.seek(0)
        return subprocess.CompletedProcess(words, status, stdout.read(), said)


def listing_for(call: Call, words: list[str]) -> bytes:
    """Return what the driver would do for `words`, or nothing if it fails or no other command can stand in."""
    if records_its_run([*call.flags, *os.environ.get("CCC_OVERRIDE_OPTIONS", "").replace("+", " ").split()]):
        return b""
    done = run_program([*call.command, "-###", *words[len(call.command) :]])
    configs = " ".join(os.fsdecode(Path(os.fsdecode(path)).read_bytes()) for path in _CONFIG.findall(done.stderr))
    return b"" if done.returncode or records_its_run(configs.split()) else done.stderr


def dependency_file_in(jobs: Jobs) -> str:
    """Return the dependency file that the last front end among `jobs` writes, or nothing."""
    paths = [value for job in jobs if "-cc1" in job for word, value in pairwise(job) if word == "-dependency-file"]
    return paths[-1] if paths else ""


def comparable(jobs: Jobs) -> list[str]:
    """Return the words of `jobs` less their outputs, and less the random parts of temporary files' names."""
    pairs = (pair for job in jobs for pair in pairwise(("", *job)))
    return [_RANDOM_PART.sub("", word) for before, word in pairs if before not in ("-o", "-dumpdir")]


def redirect(call: Call, output: Path) -> Redirected | None:
    """Return the call's command for writing to `output`, or None if that would change anything else."""
    if not (own := jobs_in(listing_for(call, call.words))):
        return None
    moved = [*call.words, "-fno-crash-diagnostics", "-o", str(output)]
    # The driver names the dependency file and its target after the output, unless something else has named them.
    file = ["-MF", path] if (path := dependency_file_in(own)) else []
    target = [] if last_of(arguments_in(call.flags), "-MT", "-MQ").name else ["-MQ", call.output]
    for flags in ([*file, *target], file, []) if file else ([],):
        if comparable(jobs_in(listing_for(call, [*moved, *flags]))) == comparable(own):
            return Redirected([*moved, *flags], own)
    return None


def check_separable(calls: list[Call], words: list[str]) -> None:
    """Raise Declined unless a command for each source does what the one for all, `words`, does."""
    if not (listing := listing_for(calls[0], words)) or b"warning: " in listing:
        raise Declined(INSEPARABLE)


def _build_aside(call: Call, scratch: Path) -> Baseline | None:
    """Return None if only the command as it stands can show what the compiler does."""
    name, report = os.path.basename(call.output), scratch / "frames"
    (output := scratch / "output" / name).parent.mkdir()
    if not (command := redirect(call, output)):
        return None
    done, written = command.run(*(frame_report_flags(report) if call.source else ()))
    if done.returncode < 0 and done.returncode != -signal.SIGXFSZ:
        raise CompilerFailed(done.returncode)
    if done.returncode or os.listdir(output.parent) != [name]:  # the cause may be ours, such as a full TMPDIR
        return None

    def restored(text: bytes) -> bytes:
        return text.replace(os.fsencode(f"{output.parent}/"), os.fsencode(call.output.removesuffix(name)))

    content, stdout, stderr = output.read_bytes(), restored(done.stdout), restored(done.stderr)
    texts, mark = [content, stdout, stderr], os.fsencode(scratch.name)
    for path in written:  # a linker's map and dependency file name its output
        if mark in (text := Path(path).read_bytes()):
            rewrite(path, text := restored(text))
            texts.append(text)
    if any(mark in text for text in texts):
        return None
    frames = read_frames(report) if call.source else None
    return Baseline(content, output.stat(), frames, stdout, stderr, command.dependency_file, is_whole=not written)


def _build_in_place(call: Call, side_files: SideFiles) -> Baseline:
    """Run the command as typed, since the driver names its side files after its output."""
    command = Redirected(call.words, jobs_in(listing_for(call, call.words)))
    before = {path: stamp(path) for path in (call.output, *side_files.paths)}
    done, written = command.run()
    new = {path for path, old in before.items() if stamp(path) not in (old, None)}
    if done.returncode or call.output not in new:
        show(done.stdout, done.stderr)
        raise CompilerFailed(done.returncode)
    output, is_whole = Path(call.output), bool(command.jobs) and new.issuperset(written)
    files = {path: Path(path).read_bytes() for path in side_files.paths if path in new}
    printed = (done.stdout, done.stderr)
    return Baseline(output.read_bytes(), output.stat(), None, *printed, command.dependency_file, is_whole, files)


def build_baseline(call: Call, side_files: SideFiles | None = None) -> Baseline:
    """Run the user's command, and hold its output back until `deliver`. Raises CompilerFailed if it fails."""
    baseline, output = None, Path(call.output)
    if side_files:
        baseline = _build_in_place(call, side_files)
    else:
        with suppress(OSError), tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            baseline = _build_aside(call, Path(scratch))
    if not baseline:
        old = stamp(call.output)
        if (status := run_as_typed(call.words)) or stamp(call.output) in (old, None):
            raise CompilerFailed(status)
        baseline = Baseline(output.read_bytes(), output.stat())
    output.unlink(missing_ok=True)  # an older one too, which the new dependency file might vouch for
    return baseline
