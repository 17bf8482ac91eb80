"""The rules that the checks apply, and the flaws that they find."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from passopt.objects.object_file import DEFAULT_FRAME_GROWTH


@dataclass(frozen=True)
class Flaw:
    """One reason why a candidate cannot stand in for the baseline."""

    reason: str
    functions: frozenset[str] = frozenset()  # those that a repair should leave to the compiler, if that can help
    # The check that found it. "stack" means that a frame grew, which the repair has its own remedy for.
    kind: Literal["code", "symbols", "stack", "secrets", "speed", "link size"] = "code"

    def __str__(self) -> str:
        """Return the check, and after a colon the reason and a function at fault."""
        is_named = not self.functions or not self.functions.isdisjoint(self.reason.replace(",", "").split())
        return f"the {self.kind} check: {self.reason}" + ("" if is_named else f", in {min(self.functions)}")


@dataclass(frozen=True)
class Rules:
    """What the user and the objective allow a candidate to differ in."""

    frame_growth: int = DEFAULT_FRAME_GROWTH  # bytes, over a whole chain of calls
    secrets: bool = True  # the code may handle secrets
    for_size: bool = True  # if not, the object may grow, and unrolling and inlining may repeat its branches
    keep_speed: bool = False  # no function or loop may run more instructions
    linked_later: bool = True  # it goes into images that passopt never measures
    same_calls: bool = False  # no code may move from one section to another
    excluded: frozenset[str] = frozenset()  # functions whose timing the user counts on
    placed: frozenset[str] = frozenset()  # functions that the programmer gave a section or a special entry
    never_returning: frozenset[str] = frozenset()  # functions, beside those of the C library
    linkable: Callable[[str], bool] | None = None  # symbols that it may need, beside the baseline's
