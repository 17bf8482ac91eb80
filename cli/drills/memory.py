"""Many resets and steps, with some episodes left open as a vanished client leaves them."""

import random
from concurrent.futures import ThreadPoolExecutor

from cli.drills.findings import Finding, at_most, none_of
from cli.drills.harness import Rig
from cli.drills.samples import corpus_of, random_steps
from env_service.client import Client

_STEPS = 20  # in each episode
_CLIENTS = 8
_ABANDONED_SHARE = 0.05
_MEGABYTE = 1 << 20


def run(rig: Rig) -> list[Finding]:
    server, resets = rig.serve(f"--corpus={corpus_of(rig)}"), rig.size(10_000, 50)
    tenths, failures = [], []

    def play(seed: int) -> list[str]:
        rng = random.Random(seed)
        steps = random_steps(client, rng, _STEPS, _STEPS + (rng.random() < _ABANDONED_SHARE))
        return [step.failure for step in steps if step.failure]

    with Client(server.address) as client, ThreadPoolExecutor(_CLIENTS) as threads:
        for _ in range(10):
            seeds = [rig.random.getrandbits(63) for _ in range(resets // 10)]
            failures += [failure for episode in threads.map(play, seeds) for failure in episode]
            tenths.append(server.memory())
    return [
        Finding("resets", resets),
        Finding("steps, each of them compiled", resets * _STEPS),
        none_of("steps that failed", failures),
        Finding("MiB of the server and its workers, after each tenth", " ".join(str(n // _MEGABYTE) for n in tenths)),
        at_most("change from the first tenth to the end, in percent", 100 * abs(tenths[-1] / tenths[0] - 1), 10),
    ]
