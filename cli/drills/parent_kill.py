"""Kill each command with -9 while it has children at work, and see what is left."""

import time
from concurrent.futures import ThreadPoolExecutor

from cli.drills.findings import Finding, none_of
from cli.drills.harness import Rig, Started
from cli.drills.samples import SLOW_SOURCE, corpus_of, small_functions
from cli.drills.training_runs import ENDLESS, checkpoints_of, start_trainer
from env_service.client import Client
from passopt.compiler.toolchain import find_toolchain

_SECONDS = 5.0
_WORKER, _COMPILER = "passopt.engines.worker", "-fno-crash-diagnostics"


def _kill(name: str, parent: Started, child: str) -> list[Finding]:
    parent.wait_until(lambda: parent.family(child), f"a child of {name}")
    time.sleep(0.2)
    children, started = len(parent.family()) - 1, time.monotonic()
    parent.process.kill()
    while (left := parent.family()) and time.monotonic() < started + _SECONDS:
        time.sleep(0.02)
    return [
        Finding(f"{name}: seconds until its descendants ({children}) had ended", round(time.monotonic() - started, 2)),
        none_of(f"{name}: processes left after {_SECONDS:.0f} s", [str(process) for process in left]),
    ]


def run(rig: Rig) -> list[Finding]:
    server = rig.serve()
    with Client(server.address) as client, ThreadPoolExecutor() as threads:
        threads.submit(client.optimise, SLOW_SOURCE, "c++")
        findings = _kill("serve", server, _COMPILER)
    findings += _kill("infer", rig.start("infer", rig.write("slow.cpp", SLOW_SOURCE)), _COMPILER)
    compile_many = (*find_toolchain().compiler.command, "-Oz", "-c", rig.write("many.c", small_functions(40)))
    findings += _kill("cc", rig.start("cc", *compile_many, PASSOPT_EFFORT="max"), _WORKER)
    trainer = start_trainer(rig, rig.folder / "run", ENDLESS, f"--corpus={corpus_of(rig)}")
    if not rig.quick:
        trainer.wait_until(lambda: checkpoints_of(trainer), "a checkpoint")
    return findings + _kill("train", trainer, _WORKER)
