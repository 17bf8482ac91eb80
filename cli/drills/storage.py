"""The drills of stored files: a damaged cache, a full disk, a read-only one, and two trainers on one folder."""

import os
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from signal import SIGHUP, SIGKILL, SIGTERM

from cli.drills.harness import Command, Figure, Harness, at_least, none_of, send_signal, wait_until
from cli.drills.samples import MATRIX_PRODUCT, PROGRAM
from cli.drills.training import await_checkpoints, saved_steps, start_trainer
from passopt.errors import ToolchainError
from passopt.objects.object_file import read_object
from passopt.policy.network import load_policy

# One build in so many has its very object damaged; is killed; has a comment edited, so that the kill meets a search.
_FULL_PERIODS, _QUICK_PERIODS = (31, 4, 24), (5, 2, 4)
_OLD_OBJECT = b"from an earlier build"


def _flip_bits(harness: Harness, target: bytes | None) -> int:
    """Flip a bit in a random file of the cache, and one in each file that holds `target`. Return how many."""
    files = sorted(filter(os.path.getsize, filter(Path.is_file, (harness.folder / "cache").rglob("*"))))
    chosen = [*(path for path in files if target and target in path.read_bytes()), harness.random.choice(files)]
    for path in chosen:
        content = bytearray(path.read_bytes())
        content[harness.random.randrange(len(content))] ^= 1 << harness.random.randrange(8)
        path.write_bytes(content)
    return len(chosen)


def damaged_builds(harness: Harness) -> list[Figure]:
    """Build again and again while bits of the cache flip and processes are killed. Each object must be the same."""
    source = harness.write("mix.c", MATRIX_PRODUCT)  # it gains, so the compiler's object cannot pass for passopt's
    output, rng, seen, problems, wrong = source.with_suffix(".o"), harness.random, Counter[str](), [], []

    def build(kill_after: float | None = None) -> float:
        """Call the launcher, perhaps signal it, one of its processes or all of them, and return the seconds taken."""
        started, call = time.monotonic(), harness.launch(source, PASSOPT_EFFORT="fast")
        if kill_after is not None:
            with suppress(subprocess.TimeoutExpired):
                call.process.wait(kill_after)
            if family := call.family():
                victims = rng.choice([family[:1], [rng.choice(family)], family])
                send_signal(victims, rng.choice([SIGKILL, SIGKILL, SIGTERM, SIGHUP]))
                seen["kills"] += 1
        status, warnings = call.wait(), call.log.count("was damaged")
        seen["warnings"] += warnings
        if status > 0 or (status and kill_after is None) or len(call.log.splitlines()) > min(warnings, 1):
            problems.append(f"exit {status}: {call.last_line}")
        return time.monotonic() - started

    baseline = read_object(harness.compile("-Oz", "-c", source.name, "-o-"))
    search_seconds, clean, hit_seconds = build(), output.read_bytes(), build()
    count, periods = harness.size(1000, 6), _QUICK_PERIODS if harness.quick else _FULL_PERIODS
    for number in range(count):
        aims, kills, edits = (number % period == 0 for period in periods)
        output.unlink()
        seen["bits"] += _flip_bits(harness, clean if aims else None)
        if edits:
            source.write_text(f"{MATRIX_PRODUCT}// {number}\n")
        if kills:
            build(kill_after=rng.uniform(0, search_seconds if edits else hit_seconds))
        if not output.exists():  # make would take any file for done
            build()
        if output.read_bytes() != clean:
            wrong.append(f"build {number}")
    return [
        Figure("builds", count),
        at_least("bytes that a clean build saves", baseline.size - read_object(clean).size, 1),
        Figure("bits flipped", seen["bits"]),
        at_least("times that damage was found", seen["warnings"], 1),
        at_least("kills", seen["kills"], 1),
        none_of("builds with other bytes than a clean one", wrong),
        none_of("calls that failed, or said more than one warning", problems),
    ]


def _mount_small_disk(harness: Harness, path: Path) -> tuple[tuple[str, ...], Path]:
    """Mount a tmpfs in a namespace of its own. Return the command that enters it, and this process's path to it."""
    path.mkdir()
    holding, pipe = ["unshare", "--map-root-user", "--mount", "cat"], subprocess.PIPE
    holder = harness.enter_context(subprocess.Popen(holding, stdin=pipe, stdout=pipe, stderr=pipe))
    assert holder.stdin and holder.stdout
    with suppress(BrokenPipeError):  # cat's echo will show that the namespace is ready
        holder.stdin.write(b"\n")
        holder.stdin.flush()
    prefix = ("nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials", "--wd=.")
    mount = [*prefix, "mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", str(path)]
    if not holder.stdout.readline() or subprocess.run(mount, capture_output=True).returncode:
        raise ToolchainError("this drill mounts a disk of its own, and needs `unshare --map-root-user --mount`")
    return prefix, Path(f"/proc/{holder.pid}/root{path}")


def _clear_error(name: str, command: Command, cause: str) -> Figure:
    status, line = command.wait(), command.last_line
    is_clear = status == 1 and line.startswith("passopt: ") and cause in line and "Traceback" not in command.log
    return Figure(name, line[:200] if is_clear else f"exit {status}: {line[:200]}", "exit 1 and the cause", is_clear)


def bad_storage(harness: Harness) -> list[Figure]:
    """Run two trainers on one folder, then fill the disk, then make it read-only. Stored files must survive."""
    source, disk = harness.write("program.c", PROGRAM), harness.folder / "disk"
    prefix, visible = _mount_small_disk(harness, disk)

    def train() -> Command:
        return start_trainer(harness, disk / "run", prefix=prefix)

    def infer() -> Command:
        return harness.start("infer", source, "--budget=1", "-o", disk / "old.o", prefix=prefix)

    def fill_disk() -> bool:
        """Fill the disk, and return whether the trainer had ended. Until then each save frees the file it replaces."""
        has_ended = trainer.process.poll() is not None
        with suppress(OSError), (visible / "filler").open("ab", buffering=0) as filler:
            while filler.write(bytes(1 << 20)):
                pass
        return has_ended

    (visible / "old.o").write_bytes(_OLD_OBJECT)
    await_checkpoints(trainer := train())
    figures = [_clear_error("a second trainer", train(), "another passopt train")]
    steps = saved_steps(visible / "run")
    wait_until(fill_disk, "the trainer to meet the full disk")
    figures.append(_clear_error("train, full disk", trainer, "No space"))
    figures.append(_clear_error("infer, full disk", infer(), "No space"))
    launcher = harness.launch(source, prefix, PASSOPT_CACHE_DIR=str(disk / "cache"), PASSOPT_BUDGET="1")
    figures.append(none_of("cc with its cache on the full disk: failures", [launcher.log] if launcher.wait() else []))

    subprocess.run([*prefix, "mount", "-o", "remount,ro,bind", str(disk)], check=True)
    for name in ("policy", "best"):
        load_policy(visible / "run" / name)
    return [
        *figures,
        _clear_error("train, read-only", train(), "cannot write"),
        _clear_error("infer, read-only", infer(), "cannot write"),
        at_least("steps in the checkpoint, which opens with its policies", saved_steps(visible / "run"), steps),
        none_of("stored files that changed", [] if (visible / "old.o").read_bytes() == _OLD_OBJECT else ["old.o"]),
    ]
