"""Counting tries. Every search method and every lever draws on one count."""

from collections.abc import Iterable
from dataclasses import dataclass

from passopt.errors import CompileFailure

EFFORTS = {"fast": 2, "default": 16, "max": 256}
MAX_BUDGET = 100_000

_FIXED_WORK = 40  # a try's overhead, in instructions compiled
_MOST_WORK = 1.3  # against an even share of the tries


def work_of(instructions: int) -> int:
    return instructions + _FIXED_WORK


@dataclass
class Budget:
    """The tries that a search may spend. Their work is counted too, since they lean to large functions."""

    limit: int
    spent: int = 0
    timeouts: int = 0
    mean_work: float = 1.0
    work_spent: float = 0.0  # in tries of an average function

    @property
    def left(self) -> int:
        return self.limit - self.spent

    @property
    def work_left(self) -> float:
        return _MOST_WORK * self.limit - self.work_spent

    def measure_work_by(self, instructions: Iterable[int]) -> None:
        """Take the work of an average function from functions of these sizes."""
        works = list(map(work_of, instructions))
        self.mean_work = sum(works) / len(works) if works else 1.0

    def weight(self, instructions: int) -> float:
        return work_of(instructions) / self.mean_work

    def spend_on_function(self, instructions: int) -> None:
        self.spent += 1
        self.work_spent += self.weight(instructions)

    def spend_on_module(self, functions: int) -> None:
        self.spent += functions
        self.work_spent += functions

    def note(self, failure: CompileFailure) -> None:
        self.timeouts += failure.reason in ("timeout", "memory")
