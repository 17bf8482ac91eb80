"""Two trainers on one folder, a full disk and a read-only one. The disk is a small tmpfs that only the drill sees."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from cli.drills.findings import Finding, at_least, none_of
from cli.drills.harness import Rig, Started, wait_until
from cli.drills.samples import PROGRAM, corpus_of
from cli.drills.training_runs import ENDLESS, checkpoints_of, saved_steps, start_trainer
from passopt.compiler.toolchain import find_toolchain
from passopt.errors import ToolchainError
from passopt.policy.network import load_policy

_OLD_OBJECT = b"from an earlier build"


@dataclass(frozen=True)
class _Disk:
    path: Path  # for commands that run behind `prefix`
    seen: Path  # the same folder, for this process
    prefix: tuple[str, ...]

    def fill(self) -> None:
        with suppress(OSError), (self.seen / "filler").open("ab", buffering=0) as filler:
            while filler.write(bytes(1 << 20)):
                pass


@contextmanager
def _small_disk(rig: Rig) -> Iterator[_Disk]:
    (path := rig.folder / "disk").mkdir()
    holding = ["unshare", "--map-root-user", "--mount", "cat"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as holder:
        assert holder.stdin and holder.stdout
        with suppress(BrokenPipeError):
            holder.stdin.write(b"\n")
            holder.stdin.flush()
        prefix = ("nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials", "--wd=.")
        mount = [*prefix, "mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", str(path)]
        if not holder.stdout.readline() or subprocess.run(mount, capture_output=True).returncode:
            raise ToolchainError("this drill mounts a disk of its own, and needs `unshare --map-root-user --mount`")
        yield _Disk(path, Path(f"/proc/{holder.pid}/root{path}"), prefix)


def _refusal(name: str, command: Started, cause: str) -> Finding:
    status, line = command.status(), command.last_line
    is_clear = status == 1 and line.startswith("passopt: ") and cause in line and "Traceback" not in command.said
    return Finding(name, line[:200] if is_clear else f"exit {status}: {line[:200]}", "exit 1 and the cause", is_clear)


def run(rig: Rig) -> list[Finding]:
    corpus, source = f"--corpus={corpus_of(rig)}", rig.write("program.c", PROGRAM)
    with _small_disk(rig) as disk:

        def train() -> Started:
            return start_trainer(rig, disk.path / "run", ENDLESS, corpus, prefix=disk.prefix)

        def infer() -> Started:
            return rig.start("infer", source, "--budget=1", "-o", disk.path / "old.o", prefix=disk.prefix)

        def has_ended() -> bool:
            disk.fill()  # again and again: each save frees the file that it replaces
            return trainer.process.poll() is not None

        (disk.seen / "old.o").write_bytes(_OLD_OBJECT)
        trainer = train()
        trainer.wait_until(lambda: checkpoints_of(trainer), "a checkpoint")
        findings = [_refusal("a second trainer", train(), "another passopt train")]
        steps = saved_steps(disk.seen / "run")
        wait_until(has_ended, "the trainer to meet the full disk")
        disk.fill()
        findings += [
            _refusal("train, full disk", trainer, "No space"),
            _refusal("infer, full disk", infer(), "No space"),
        ]
        build = (*find_toolchain().compiler.command, "-Oz", "-c", source)
        variables = {"PASSOPT_CACHE_DIR": str(disk.path / "cache"), "PASSOPT_BUDGET": "1"}
        launcher = rig.start("cc", *build, prefix=disk.prefix, **variables)
        findings.append(none_of("cc with its cache on the full disk: failures", [launcher.said] * launcher.status()))

        subprocess.run([*disk.prefix, "mount", "-o", "remount,ro,bind", str(disk.path)], check=True)
        findings += [
            _refusal("train, read-only", train(), "cannot write"),
            _refusal("infer, read-only", infer(), "cannot write"),
        ]
        for name in ("policy", "best"):
            load_policy(disk.seen / "run" / name)
        spoilt = [] if (disk.seen / "old.o").read_bytes() == _OLD_OBJECT else ["the old object"]
        return [
            *findings,
            at_least("steps in the checkpoint, which opens with its policies", saved_steps(disk.seen / "run"), steps),
            none_of("stored files that changed", spoilt),
        ]
