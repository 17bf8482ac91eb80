"""What a search or a replay gives back."""

from dataclasses import dataclass

from passopt.objects.object_file import ObjectFile
from passopt.plans.plan import Plan


@dataclass(frozen=True)
class FunctionOutcome:
    name: str
    baseline_bytes: int  # of code; 0 if the baseline inlined it away
    bytes: int  # 0 if the result did
    passes: str  # as `opt -passes=` takes them
    baseline_frame: int
    frame: int


@dataclass(frozen=True)
class Outcome:
    """The object to use, with its plan, beside the baseline."""

    baseline: ObjectFile
    result: ObjectFile
    plan: Plan
    engine: str
    fallback: str | None = None  # why the baseline was kept
    tries: int = 0
    timeouts: int = 0
    stale: bool = False  # a replayed plan was made for other code
    unable: bool = False  # passopt could not work on the unit, which is not the same as finding nothing better

    @property
    def gain(self) -> float:
        return 1 - self.result.size / self.baseline.size if self.baseline.size else 0.0

    @property
    def functions(self) -> list[FunctionOutcome]:
        before, after = self.baseline, self.result
        return [
            FunctionOutcome(
                name=name,
                baseline_bytes=before.functions.get(name, 0),
                bytes=after.functions.get(name, 0),
                passes=self.plan.passes_of(name) if name in after.functions else "",
                baseline_frame=before.frames.get(name, 0),
                frame=after.frames.get(name, 0),
            )
            for name in before.functions | after.functions
        ]
