"""What a check finds, and what it is told."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from passopt.objects.object_file import DEFAULT_FRAME_GROWTH


@dataclass(frozen=True)
class Flaw:
    """One reason why a candidate cannot stand in for the baseline."""

    reason: str
    functions: frozenset[str] = frozenset()  # those to put back to the compiler's way; none if that cannot help
    kind: Literal["stack", "other"] = "other"  # "stack" if a frame grew, which the repair has its own remedy for


@dataclass(frozen=True)
class Rules:
    """What the user and the objective allow a candidate to differ in."""

    frame_growth: int = DEFAULT_FRAME_GROWTH  # bytes, over a whole chain of calls
    secrets: bool = True  # the code may hold some
    for_size: bool = True  # otherwise it may grow, and unrolling and inlining may repeat its branches
    linked_later: bool = True  # into images that nobody will compare with the baseline's
    same_calls: bool = False  # no code may move from one section to another
    excluded: frozenset[str] = frozenset()  # functions whose timing the user counts on
    linkable: Callable[[str], bool] | None = None  # symbols that it may need, beside the baseline's
