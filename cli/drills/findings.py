"""What a drill reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    name: str
    value: float | str
    bound: str = ""  # empty for a figure that is only reported
    holds: bool = True
    timed: bool = False  # it means something only at full size, on a machine that does nothing else


def at_most(name: str, value: float, bound: float, timed: bool = False) -> Finding:
    return Finding(name, round(value, 3), f"at most {bound:g}", value <= bound, timed)


def at_least(name: str, value: float, bound: float, timed: bool = False) -> Finding:
    return Finding(name, round(value, 3), f"at least {bound:g}", value >= bound, timed)


def none_of(name: str, problems: list[str]) -> Finding:
    return Finding(name, f"{len(problems)}, the first: {problems[0][:300]}" if problems else 0, "0", not problems)
