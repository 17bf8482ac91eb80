"""An outcome as users see it, in Python, in JSON and in words."""

import builtins
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from passopt.catalogue import STOCK, Passes
from passopt.plans import speed_pipelines
from passopt.plans.plan import Plan, SpeedPlan
from passopt.search.outcome import FunctionOutcome, Outcome

_MOST_NAMED = 4  # passes in a summary
_CONTENTS = ("object_code", "plan", "side_files")
_PUT_BACK = "put back to the compiler's way"


@dataclass(frozen=True)
class FunctionResult:
    """What became of one function."""

    name: str  # the symbol
    baseline_bytes: int  # of code; 0 if the baseline has no such function
    bytes: int  # 0 if the result has none
    passes: str  # as `opt -passes=` takes them
    summary: str  # the passes, for people to read
    baseline_frame: int  # bytes of stack
    frame: int
    put_back: bool = False  # the plan's own way failed a check, so it starts from the compiler's inlining and passes

    @property
    def saved(self) -> int:
        return self.baseline_bytes - self.bytes


def gain_of(baseline_bytes: int, size: int) -> float:
    return 1 - size / baseline_bytes if baseline_bytes else 0.0


@dataclass(frozen=True)
class Result:
    """The object that was kept for one source, its plan, and the figures of its search."""

    object_code: builtins.bytes = field(repr=False)
    plan: str = field(repr=False)  # JSON
    baseline_bytes: int
    bytes: int
    tries: int
    timeouts: int
    seconds: float
    engine: str
    fallback: str | None  # why the baseline was kept
    stale: bool  # the replayed plan was made for other code
    functions: tuple[FunctionResult, ...] = field(repr=False)  # most bytes saved first
    server: str | None = None  # the shared server that made the plan
    objective: str = "size"
    predicted: bool = False  # a speed plan that nobody has timed
    side_files: Mapping[Path, builtins.bytes] = field(default_factory=dict, repr=False)  # that describe the object

    @property
    def gain(self) -> float:
        return gain_of(self.baseline_bytes, self.bytes)

    @property
    def saved(self) -> int:
        return self.baseline_bytes - self.bytes

    @classmethod
    def of(cls, outcome: Outcome, seconds: float, server: str | None = None) -> Self:
        functions = (
            FunctionResult(**asdict(each), summary=_summary(each, outcome), put_back=_put_back(outcome.plan, each.name))
            for each in outcome.functions
        )
        return cls(
            object_code=outcome.result.content,
            plan=outcome.plan.to_json() + "\n",
            baseline_bytes=outcome.baseline.size,
            bytes=outcome.result.size,
            tries=outcome.tries,
            timeouts=outcome.timeouts,
            seconds=seconds,
            engine=outcome.engine,
            fallback=outcome.fallback,
            stale=outcome.stale,
            server=server,
            objective=outcome.plan.objective,
            predicted=is_predicted(outcome.plan),
            functions=tuple(sorted(functions, key=lambda function: (-function.saved, function.name))),
        )

    def to_dict(self) -> dict[str, object]:
        """Return the document that `passopt infer --json` prints."""
        fields = {name: value for name, value in asdict(self).items() if name not in _CONTENTS}
        return {"gain": self.gain, **fields}


@dataclass(frozen=True)
class FileResult:
    """The result for one file of a project, or the reason why it was left out."""

    name: str
    output: str | None = None
    result: Result | None = None
    error: str | None = None  # why there is no result


@dataclass(frozen=True)
class ProjectResult:
    """The results for all of a project's files, and their totals."""

    files: tuple[FileResult, ...]
    seconds: float

    @cached_property
    def done(self) -> list[tuple[str, Result]]:
        """The name and result of each file that was not left out, with the most bytes saved first."""
        return sorted(((file.name, file.result) for file in self.files if file.result), key=lambda pair: -pair[1].saved)

    @property
    def failed(self) -> list[FileResult]:
        return [file for file in self.files if not file.result]

    @property
    def baseline_bytes(self) -> int:
        return sum(result.baseline_bytes for _, result in self.done)

    @property
    def bytes(self) -> int:
        return sum(result.bytes for _, result in self.done)

    @property
    def tries(self) -> int:
        return sum(result.tries for _, result in self.done)

    @property
    def gain(self) -> float:
        return gain_of(self.baseline_bytes, self.bytes)

    def to_dict(self) -> dict[str, object]:
        return {
            **{name: getattr(self, name) for name in ("gain", "baseline_bytes", "bytes", "tries", "seconds")},
            "predicted": any(result.predicted for _, result in self.done),
            "timeouts": sum(result.timeouts for _, result in self.done),
            "files": [{"file": f.name, "output": f.output, **f.result.to_dict()} for f in self.files if f.result],
            "left_out": [{"file": file.name, "reason": file.error} for file in self.failed],
        }


def is_predicted(plan: Plan) -> bool:
    """Return whether `plan` is a speed plan that nobody has timed."""
    return isinstance(plan, SpeedPlan) and plan.speedup is None


def _put_back(plan: Plan, name: str) -> bool:
    return plan.stage is not None and not plan.stage.optimised and name in plan.stage.stock


def _summary(function: FunctionOutcome, outcome: Outcome) -> str:
    if outcome.plan.stage is None:
        return "the compiler's own"
    if function.name not in outcome.result.functions:
        return "inlined or dropped"
    if isinstance(outcome.plan, SpeedPlan):
        return summarise_for_speed(outcome.plan, function.name)
    return _summarise_plan(outcome.plan, function.name, STOCK)


def _summarise_plan(plan: Plan, name: str, stock_passes: Passes) -> str:
    passes = plan.passes_of(name)
    if _put_back(plan, name):
        return f"{_PUT_BACK}, then {_listing(_short_names(passes))}" if passes else _PUT_BACK
    return summarise_passes(passes, not plan.stage or plan.stage.optimised, stock_passes)


def summarise_for_speed(plan: SpeedPlan, name: str) -> str:
    return " ".join((_summarise_plan(plan, name, speed_pipelines.STOCK), *plan.options.get(name, ())))


def _short_names(pipeline: str) -> list[str]:
    return re.findall(r"[\w-]+", re.sub(r"<[^>]*>|[\w-]+\(", "", pipeline))


def _listing(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")


def summarise_passes(pipeline: str, after_stock: bool, stock_passes: Passes = STOCK) -> str:
    """Return how the passes differ from the stock ones, or the names of the first few if they differ much."""
    names = _short_names(pipeline)
    listing = _listing(names)
    if after_stock:
        return f"stock, then {listing}" if names else "stock"
    listed, stock = Counter(names), Counter(_short_names(",".join(stock_passes)))
    edits = [
        f"{sign}{name}{f'*{count}' if count > 1 else ''}"
        for sign, difference in (("-", stock - listed), ("+", listed - stock))
        for name, count in difference.items()
    ]
    if len(edits) > _MOST_NAMED:
        return listing or "the early pipeline alone"
    if edits:
        return " ".join(("stock", *edits))
    return "stock" if names == _short_names(",".join(stock_passes)) else "stock, reordered"
