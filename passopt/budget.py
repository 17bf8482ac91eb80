"""Counting tries. Every search method and every lever draws on one count."""

from dataclasses import dataclass

from passopt.errors import CompileFailure

EFFORTS = {"fast": 2, "default": 16, "max": 256}
MAX_BUDGET = 100_000


@dataclass
class Budget:
    limit: int
    spent: int = 0
    timeouts: int = 0

    @property
    def left(self) -> int:
        return self.limit - self.spent

    def take(self, tries: int) -> bool:
        """Spend `tries` if there are that many."""
        if tries > self.left:
            return False
        self.spent += tries
        return True

    def note(self, failure: CompileFailure) -> None:
        self.timeouts += failure.reason == "timeout"
