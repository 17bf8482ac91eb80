"""What a linked lever program does and needs, and the ways in which that can be worse than its baseline."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from passopt.difftest.execution import Execution, run_image, trace_image
from passopt.objects.object_file import read_contents

_OUTPUT = re.compile(r"^(.+)\t([0-9a-f]{16})$", re.MULTILINE)
_MEASURES = re.compile(r"^([0-9a-f]{8}) ([0-9a-f]{8})$", re.MULTILINE)
_ONE_SECRET = re.compile(r" secret_begins\n(.*?) secret_ends\n", re.DOTALL)
_BLOCK = re.compile(r"^Trace [^/]*/([0-9a-f]+)/", re.MULTILINE)


@dataclass(frozen=True)
class CheckResult:
    """What the driver's calls of one function gave and needed."""

    label: str
    checksum: str
    stack_bytes: int  # at the deepest
    key_words: int  # left on the stack afterwards


@dataclass(frozen=True)
class Footprint:
    """What one run of a linked image did, and the memory that the image needs."""

    image: Path
    target: str
    behaviour: Execution
    checks: tuple[CheckResult, ...]  # that ended
    image_bytes: int  # text + data
    ram_bytes: int  # data + bss


@dataclass(frozen=True)
class Difference:
    """One way in which a result is worse than its baseline."""

    problem: str  # one of a few, so that they can be counted
    detail: str


def measure(image: Path, target: str) -> Footprint:
    """Run `image` once. It is read here, not by passopt's own reader of objects, which is under test."""
    behaviour = run_image(image, target)
    lines = zip(
        _OUTPUT.findall(behaviour.output.decode(errors="replace")),
        _MEASURES.findall(behaviour.errors.decode(errors="replace")),
        strict=False,
    )
    sections = read_contents(image.read_bytes()).sections
    return Footprint(
        image=image,
        target=target,
        behaviour=behaviour,
        checks=tuple(
            CheckResult(label, total, int(stack, 16), int(keys, 16)) for (label, total), (stack, keys) in lines
        ),
        image_bytes=sum(section.size for section in sections if section.loaded),
        ram_bytes=sum(section.size for section in sections if section.in_ram),
    )


def _paths(footprint: Footprint) -> list[int]:
    """Return how many ways each function with a secret takes through its blocks, over all the secrets tried."""
    *functions, _ = trace_image(footprint.image, footprint.target).split(" all_secrets_tried\n")
    return [len({tuple(_BLOCK.findall(run)) for run in _ONE_SECRET.findall(trace)}) for trace in functions]


def secret_differences(baseline: Footprint, result: Footprint) -> Iterator[Difference]:
    """Yield one for each function that takes one path whatever its secret in `baseline`, and several in `result`."""
    if max(after := _paths(result)) > 1:
        for at, (old, new) in enumerate(zip(_paths(baseline), after, strict=True)):
            if old == 1 < new:
                yield Difference("branch on a secret", f"function {at + 1} with a secret takes {new} paths, not 1")


def differences(baseline: Footprint, result: Footprint, frame_growth: int, for_size: bool) -> Iterator[Difference]:
    """Yield each way in which `result` is wrong, or needs more than `baseline`."""
    if not result.behaviour.succeeded or len(result.checks) != len(baseline.checks):
        unfinished = "".join(f" in {check.label}" for check in baseline.checks[len(result.checks) :][:1])
        yield Difference("output", f"{result.behaviour.ending}{unfinished}")
    for old, new in zip(baseline.checks, result.checks, strict=False):
        if (new.label, new.checksum) != (old.label, old.checksum):
            yield Difference("output", f"{old.label} prints something else")
        elif new.stack_bytes > old.stack_bytes + frame_growth:
            yield Difference("stack", f"{old.label} needs {new.stack_bytes} bytes, not {old.stack_bytes}")
        if new.key_words and not old.key_words:
            yield Difference("wipe", f"{old.label} leaves {new.key_words} words of its keys")
    if result.ram_bytes > baseline.ram_bytes:
        yield Difference("RAM", f"{result.ram_bytes} bytes, not {baseline.ram_bytes}")
    if for_size and result.image_bytes > baseline.image_bytes:
        yield Difference("linked size", f"{result.image_bytes} bytes, not {baseline.image_bytes}")
