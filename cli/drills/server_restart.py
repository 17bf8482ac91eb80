"""Kill the server during training: one that the user started, and the trainer's own."""

import signal
import time
from pathlib import Path

from cli.drills.findings import Finding, at_least, none_of
from cli.drills.harness import Rig, Started
from cli.drills.samples import corpus_of
from cli.drills.training_runs import ENDLESS, checkpoints_of, start_trainer
from ppo.checkpoint import Logdir

_CHECKPOINTS_AFTER = 3  # the first may rest on episodes from before the kill


def _goes_on(trainer: Started) -> float:
    """Seconds until it has made more checkpoints."""
    started, wanted = time.monotonic(), checkpoints_of(trainer) + _CHECKPOINTS_AFTER
    trainer.wait_until(lambda: checkpoints_of(trainer) >= wanted, "more checkpoints")
    return time.monotonic() - started


def _trouble_at_the_end(trainer: Started, logdir: Path) -> list[str]:
    trainer.process.send_signal(signal.SIGINT)
    is_clean = trainer.status() == 130 and "Traceback" not in trainer.said and Logdir(logdir).checkpoint()
    return [] if is_clean else [trainer.last_line]


def run(rig: Rig) -> list[Finding]:
    corpus, logdir, waits = f"--corpus={corpus_of(rig)}", rig.folder / "named", []
    server = rig.serve(corpus)
    trainer = start_trainer(rig, logdir, ENDLESS, f"--env={server.address}")
    _goes_on(trainer)
    for _ in range(rig.size(10, 1)):
        time.sleep(rig.random.uniform(0, 0.5))
        server.kill()
        time.sleep(rig.random.uniform(0, 2))
        server = rig.serve(corpus, listen=server.address)
        waits.append(_goes_on(trainer))
    trouble, own_kills = _trouble_at_the_end(trainer, logdir), rig.size(3, 0)
    if own_kills:
        trainer = start_trainer(rig, logdir := rig.folder / "own", ENDLESS, corpus)
        _goes_on(trainer)
        for _ in range(own_kills):
            trainer.family("serve --listen")[0].kill()
            _goes_on(trainer)
        trouble += _trouble_at_the_end(trainer, logdir)
    return [
        at_least("restarts of a named server after which training went on", len(waits), 1),
        Finding("kills of the trainer's own server after which it went on", own_kills),
        Finding(f"most seconds from a restart to {_CHECKPOINTS_AFTER} more checkpoints", round(max(waits), 1)),
        none_of("runs that did not end cleanly on Ctrl-C", trouble),
    ]
