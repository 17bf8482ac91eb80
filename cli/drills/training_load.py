"""How busy training with the default settings keeps the cores, and how much of that is LLVM's work."""

import time

from cli.drills.findings import Finding, at_least
from cli.drills.harness import Rig
from cli.drills.samples import corpus_of
from cli.drills.training_runs import update_steps
from passopt.engines.pool import available_cores


def run(rig: Rig) -> list[Finding]:
    corpus = corpus_of(rig) if rig.quick else rig.corpus  # else the built-in one
    server, logdir = rig.serve(*([f"--corpus={corpus}"] if corpus else [])), rig.folder / "run"
    settings = (f"--seed={rig.seed % 2**32}", "--check-share=0", *(["--steps=2000"] if rig.quick else []))
    trainer = rig.start("train", "-t", "Y", "-l", logdir, f"--env={server.address}", *settings)
    trainer.wait_until(lambda: len(update_steps(logdir)) >= rig.size(3, 1), "its first updates", pause=0.5)

    def reading() -> tuple[float, ...]:
        workers = server.metric("passopt_worker_cpu_seconds_total"), server.metric("passopt_worker_llvm_seconds_total")
        return (
            time.monotonic(),
            trainer.cpu_seconds(),
            server.cpu_seconds(),
            *workers,
            server.metric("passopt_calls_total"),
        )

    before, end = reading(), time.monotonic() + rig.size(60, 1)
    trainer.wait_until(lambda: time.monotonic() > end, "the end of the measurement", pause=0.5)
    wall, learning, serving, workers, llvm, calls = (b - a for a, b in zip(before, reading(), strict=True))
    busy, cores = learning + serving, available_cores()
    shares = {"trainer": learning, "server": serving - workers, "workers outside LLVM": workers - llvm}
    return [
        Finding("seconds measured", round(wall)),
        Finding("calls a second", round(calls / wall)),
        at_least(f"percent of {cores} cores that was busy", 100 * busy / wall / cores, 85, timed=True),
        at_least("percent of that inside LLVM", 100 * llvm / busy, 60, timed=True),
        Finding("the rest", ", ".join(f"{name} {seconds / busy:.0%}" for name, seconds in shares.items())),
    ]
