"""What is kept of each search that the benchmark runs."""

from msgspec import Struct

METHODS = ("policy", "random", "greedy", "genetic", "fixed", "opentuner")
SMALLEST_BASELINE = 1024  # bytes; in a smaller file, one instruction is a large share


class Run(Struct, frozen=True):
    """All that decides a search's result, passopt's own code aside."""

    engine: str  # with the compiler's version
    split: str
    project: str
    file: str
    target: str
    baseline: str  # its hash
    method: str
    identity: str  # of the weights and actions that the method uses
    budget: int
    seed: int
    without: str = ""  # a lever


class Record(Struct, frozen=True):
    run: Run
    baseline_bytes: int
    bytes: int
    baseline_instructions: int
    instructions: int
    functions: int
    tries: int
    timeouts: int
    fallback: str | None
    cpu_seconds: float | None  # None where a cache helped
