"""A small `passopt train`, and what its folder shows of it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

from cli.drills.harness import Rig, Started
from ppo.checkpoint import Logdir

BATCH_STEPS = 8
CHECKPOINT_PERIOD = 3  # updates
ENDLESS = 10**9


def start_trainer(rig: Rig, logdir: Path, steps: int, *words: object, prefix: Sequence[str] = ()) -> Started:
    settings = {
        **{"steps": steps, "seed": rig.seed % 2**32, "workers": 2, "init": "shipped", "episode-length": 4},
        **{"batch-size": BATCH_STEPS, "checkpoint-period": CHECKPOINT_PERIOD, "evaluation-functions": 2},
    }
    flags = (f"--{name}={value}" for name, value in settings.items())
    return rig.start("train", "-t", "Y", "-l", logdir, *flags, *words, prefix=prefix)


def saved_steps(logdir: Path) -> int:
    checkpoint = Logdir(logdir).checkpoint()
    return checkpoint.progress.steps if checkpoint else 0


def update_steps(logdir: Path) -> list[int]:
    """The step of each update that reached TensorBoard's files, read without TensorFlow."""
    steps = []
    for path in logdir.glob("events.out.tfevents.*"):
        reader = pywrap_tensorflow.PyRecordReader_New(str(path), 0, "", None)
        with suppress(errors.OutOfRangeError, errors.DataLossError):
            while True:
                reader.GetNext()
                event = Event.FromString(reader.record())
                steps += [event.step for value in event.summary.value if value.tag == "episode/reward"]
    return steps


def checkpoints_of(trainer: Started) -> int:
    return trainer.said.count("checkpoint at update")
