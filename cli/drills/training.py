"""The drills of `passopt train`: killing it, killing its server, and measuring its load."""

import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

from cli.drills.harness import Command, Figure, Harness, at_least, at_most, none_of, wait_until
from passopt.engines.pool import available_cores
from passopt.policy.network import load_policy
from ppo.checkpoint import Logdir

_BATCH_STEPS = 8
_CHECKPOINT_PERIOD = 3  # updates
_CHECKPOINTS_AFTER_KILL = 3  # the first may rest on episodes from before the kill
_MOMENTS = ("saving", "learning", "saving", "learning", "starting")


def start_trainer(
    harness: Harness, logdir: Path, source: str = "", steps: int = 10**9, prefix: Sequence[str] = ()
) -> Command:
    """Start a small training run. `source` is the flag for its episodes, by default that of the drill's corpus."""
    settings = {
        **{"steps": steps, "seed": harness.seed, "workers": 2, "init": "shipped", "episode-length": 4},
        **{"batch-size": _BATCH_STEPS, "checkpoint-period": _CHECKPOINT_PERIOD, "evaluation-functions": 2},
    }
    flags = (f"--{name}={value}" for name, value in settings.items())
    return harness.start("train", "-t", "Y", "-l", logdir, *flags, source or harness.corpus_flag, prefix=prefix)


def await_checkpoints(trainer: Command, more: int = 1) -> float:
    """Wait until the trainer has saved that many more checkpoints, and return the seconds that it took."""
    started, wanted = time.monotonic(), trainer.log.count("checkpoint at update") + more
    trainer.wait_until(lambda: trainer.log.count("checkpoint at update") >= wanted, "a checkpoint")
    return time.monotonic() - started


def saved_steps(logdir: Path) -> int:
    checkpoint = Logdir(logdir).checkpoint()
    return checkpoint.progress.steps if checkpoint else 0


def _update_steps(logdir: Path) -> list[int]:
    """Return the step of each update that reached TensorBoard's files. It reads them without TensorFlow."""
    steps = []
    for path in logdir.glob("events.out.tfevents.*"):
        reader = pywrap_tensorflow.PyRecordReader_New(str(path), 0, "", None)
        with suppress(errors.OutOfRangeError, errors.DataLossError):
            while True:
                reader.GetNext()
                event = Event.FromString(reader.record())
                steps += [event.step for value in event.summary.value if value.tag == "episode/reward"]
    return steps


def _partial_files(logdir: Path) -> set[Path]:
    return set(logdir.glob("**/.*.partial"))


def _stop_in_a_save(trainer: Command, logdir: Path) -> None:
    old, process = _partial_files(logdir), psutil.Process(trainer.process.pid)

    def caught() -> bool:
        if _partial_files(logdir) - old:
            process.suspend()
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the trainer to stop", pause=0.001)
            if _partial_files(logdir) - old:
                return True
            process.resume()
        return False

    trainer.wait_until(caught, "a save", pause=0.001)


def _await_moment(moment: str, trainer: Command, logdir: Path, harness: Harness) -> None:
    if moment == "starting":
        trainer.wait_until(lambda: "resuming" in trainer.log, "its start")
    else:
        await_checkpoints(trainer)
    if moment == "saving":
        _stop_in_a_save(trainer, logdir)
    else:
        time.sleep(harness.random.uniform(0, 1.5))


def trainer_kills(harness: Harness) -> list[Figure]:
    """Kill the trainer with -9, again and again: while it saves, while it learns, and while it starts."""
    logdir, moments = harness.folder / "run", [_MOMENTS[n % len(_MOMENTS)] for n in range(harness.size(30, 1))]
    saved, lost, not_resumed = 0, [], []

    def check_resumed(trainer: Command) -> None:
        if saved and f"resuming at step {saved}," not in trainer.log:
            not_resumed.append(f"from step {saved}: {trainer.last_line}")

    for moment in moments:
        trainer = start_trainer(harness, logdir)
        _await_moment(moment, trainer, logdir, harness)
        trainer.kill()
        check_resumed(trainer)
        saved = saved_steps(logdir)
        lost.append(sum(step > saved for step in _update_steps(logdir)))
        load_policy(logdir)
    trainer = start_trainer(harness, logdir, steps=saved + _BATCH_STEPS)
    if trainer.wait() or saved_steps(logdir) != saved + _BATCH_STEPS:
        not_resumed.append(f"to the end: {trainer.last_line}")
    check_resumed(trainer)
    return [
        Figure("kills", len(moments)),
        at_least("kills in the middle of a save", moments.count("saving"), 1),
        none_of("starts that did not resume from the checkpoint", not_resumed),
        at_most(f"most updates lost, with a checkpoint every {_CHECKPOINT_PERIOD}", max(lost), _CHECKPOINT_PERIOD),
        none_of("half-written files left in the end", [path.name for path in _partial_files(logdir)]),
    ]


def _interrupt(trainer: Command, logdir: Path) -> list[str]:
    """Send Ctrl-C, and return the trainer's last line if it does not save and end cleanly."""
    trainer.process.send_signal(signal.SIGINT)
    is_clean = trainer.wait() == 130 and "Traceback" not in trainer.log and Logdir(logdir).checkpoint()
    return [] if is_clean else [trainer.last_line]


def server_restart(harness: Harness) -> list[Figure]:
    """Kill the server during training: first one that the user started, and then the trainer's own."""
    server, logdir, waits = harness.serve(harness.corpus_flag), harness.folder / "named", []
    trainer = start_trainer(harness, logdir, f"--env={server.client.address}")
    await_checkpoints(trainer, _CHECKPOINTS_AFTER_KILL)
    for _ in range(harness.size(10, 1)):
        time.sleep(harness.random.uniform(0, 0.5))
        server.kill()
        time.sleep(harness.random.uniform(0, 2))
        server = harness.serve(harness.corpus_flag, listen=server.client.address)
        waits.append(await_checkpoints(trainer, _CHECKPOINTS_AFTER_KILL))
    trouble, own_kills = _interrupt(trainer, logdir), harness.size(3, 0)
    if own_kills:
        trainer = start_trainer(harness, logdir := harness.folder / "own")
        await_checkpoints(trainer, _CHECKPOINTS_AFTER_KILL)
        for _ in range(own_kills):
            trainer.family("serve --listen")[0].kill()
            await_checkpoints(trainer, _CHECKPOINTS_AFTER_KILL)
        trouble += _interrupt(trainer, logdir)
    return [
        at_least("restarts of a named server after which training went on", len(waits), 1),
        Figure("kills of the trainer's own server after which it went on", own_kills),
        Figure(f"most seconds from a restart to {_CHECKPOINTS_AFTER_KILL} more checkpoints", round(max(waits), 1)),
        none_of("runs that did not end cleanly on Ctrl-C", trouble),
    ]


def training_load(harness: Harness) -> list[Figure]:
    """Measure how busy training with the default settings keeps the cores, and how much of that is LLVM's work."""
    server = harness.serve(harness.corpus_flag) if harness.quick or harness.corpus else harness.serve()
    settings = (f"--seed={harness.seed}", "--check-share=0", *(["--steps=2000"] if harness.quick else []))
    logdir = harness.folder / "run"
    trainer = harness.start("train", "-t", "Y", "-l", logdir, f"--env={server.client.address}", *settings)
    trainer.wait_until(lambda: len(_update_steps(logdir)) >= harness.size(3, 1), "its first updates", pause=0.5)

    def reading() -> tuple[float, ...]:
        counters = (f"passopt_{name}_total" for name in ("worker_cpu_seconds", "worker_llvm_seconds", "calls"))
        return time.monotonic(), trainer.cpu_seconds(), server.cpu_seconds(), *map(server.metric, counters)

    before, end = reading(), time.monotonic() + harness.size(60, 1)
    trainer.wait_until(lambda: time.monotonic() > end, "the end of the measurement", pause=0.5)
    wall, learning, serving, workers, llvm, calls = (b - a for a, b in zip(before, reading(), strict=True))
    busy, cores = learning + serving, available_cores()
    shares = {"trainer": learning, "server": serving - workers, "workers outside LLVM": workers - llvm}
    return [
        Figure("seconds measured", round(wall)),
        Figure("calls a second", round(calls / wall)),
        at_least(f"percent of {cores} cores that was busy", 100 * busy / wall / cores, 85, timed=True),
        at_least("percent of that inside LLVM", 100 * llvm / busy, 60, timed=True),
        Figure("the rest", ", ".join(f"{name} {seconds / busy:.0%}" for name, seconds in shares.items())),
    ]
