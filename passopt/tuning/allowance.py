"""A tuning's budget. It counts candidates: programs that are built to be run."""

from collections.abc import Callable
from dataclasses import dataclass

DEFAULT_CANDIDATES, MOST_CANDIDATES = 100, 100_000


@dataclass
class Allowance:
    limit: int
    spent: int = 0
    progress: Callable[[int], None] | None = None  # told how many have been spent

    @property
    def left(self) -> int:
        return max(0, self.limit - self.spent)

    def part(self, limit: int) -> "Allowance":
        """What is spent from it is spent from this too."""
        return Allowance(min(limit, self.left), progress=lambda _: self.spend())

    def spend(self) -> None:
        self.spent += 1
        if self.progress:
            self.progress(self.spent)
