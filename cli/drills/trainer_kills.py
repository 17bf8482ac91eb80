"""Kill the trainer with -9, again and again: while it saves, while it learns, and while it starts."""

import signal
import time
from pathlib import Path

import psutil

from cli.drills.findings import Finding, at_least, at_most, none_of
from cli.drills.harness import Rig, Started, wait_until
from cli.drills.samples import corpus_of
from cli.drills.training_runs import (
    BATCH_STEPS,
    CHECKPOINT_PERIOD,
    ENDLESS,
    checkpoints_of,
    saved_steps,
    start_trainer,
    update_steps,
)
from passopt.policy.network import load_policy

_MOMENTS = ("saving", "learning", "saving", "learning", "starting")


def _partial_files(logdir: Path) -> set[Path]:
    return set(logdir.glob("**/.*.partial"))


def _stop_in_a_save(trainer: Started, logdir: Path) -> None:
    old, process = _partial_files(logdir), psutil.Process(trainer.process.pid)

    def caught() -> bool:
        if _partial_files(logdir) - old:
            process.send_signal(signal.SIGSTOP)
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the trainer to stop", pause=0.001)
            if _partial_files(logdir) - old:
                return True
            process.send_signal(signal.SIGCONT)
        return False

    trainer.wait_until(caught, "a save", pause=0.001)


def _await(moment: str, trainer: Started, logdir: Path, rig: Rig) -> None:
    if moment == "starting":
        trainer.wait_until(lambda: "resuming" in trainer.said, "its start")
    else:
        trainer.wait_until(lambda: checkpoints_of(trainer), "a checkpoint")
    if moment == "saving":
        _stop_in_a_save(trainer, logdir)
    else:
        time.sleep(rig.random.uniform(0, 1.5))


def run(rig: Rig) -> list[Finding]:
    logdir, corpus, kills = rig.folder / "run", f"--corpus={corpus_of(rig)}", rig.size(30, 1)
    saved, in_saves, lost, not_resumed = 0, 0, [], []

    def check_resumed(trainer: Started) -> None:
        if saved and f"resuming at step {saved}," not in trainer.said:
            not_resumed.append(f"from step {saved}: {trainer.last_line}")

    for number in range(kills):
        trainer = start_trainer(rig, logdir, ENDLESS, corpus)
        _await(moment := _MOMENTS[number % len(_MOMENTS)], trainer, logdir, rig)
        trainer.kill()
        check_resumed(trainer)
        saved, in_saves = saved_steps(logdir), in_saves + (moment == "saving")
        lost.append(sum(step > saved for step in update_steps(logdir)))
        load_policy(logdir)
    trainer = start_trainer(rig, logdir, saved + BATCH_STEPS, corpus)
    if trainer.status() or saved_steps(logdir) != saved + BATCH_STEPS:
        not_resumed.append(f"to the end: {trainer.last_line}")
    check_resumed(trainer)
    return [
        Finding("kills", kills),
        at_least("kills in the middle of a save", in_saves, 1),
        none_of("starts that did not resume from the checkpoint", not_resumed),
        at_most(f"most updates lost, with a checkpoint after every {CHECKPOINT_PERIOD}", max(lost), CHECKPOINT_PERIOD),
        none_of("half-written files left in the end", [path.name for path in _partial_files(logdir)]),
    ]
