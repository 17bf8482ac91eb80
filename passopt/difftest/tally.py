"""What a differential test did and found."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    program: str
    target: str
    origin: str  # of the plans: "policy", "random", "replayed" or "LTO"
    problem: str
    passes: list[str]  # those left in the reduced plans
    folder: str  # with the sources and the plans


@dataclass
class Tally:
    programs: Counter[str] = field(default_factory=Counter)  # tested, by target
    skipped: Counter[str] = field(default_factory=Counter)  # programs, by reason
    builds: Counter[str] = field(default_factory=Counter)  # that were run and compared, by origin
    passes: Counter[str] = field(default_factory=Counter)  # runs of each, in those builds
    kinds: Counter[str] = field(default_factory=Counter)  # lever programs that have each
    levers: Counter[str] = field(default_factory=Counter)  # lever programs whose kept plans use each
    problems: Counter[str] = field(default_factory=Counter)  # lever programs' mismatches, by comparison and kind
    failures: Counter[str] = field(default_factory=Counter)  # of LLVM, by cause: each costs a try and harms nothing
    failed_plans: list[Finding] = field(default_factory=list)  # the first random plan of each cause
    mismatches: list[Finding] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        for name, mine in vars(self).items():
            mine += getattr(other, name)
