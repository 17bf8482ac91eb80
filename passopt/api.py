"""The Python API. `import passopt` gives these names."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from passopt.driver.driver import Optimiser, Options
from passopt.driver.result import FunctionResult, Result
from passopt.errors import InputError, PassoptError
from passopt.plans.plan import Plan, parse_plan

__all__ = ["FunctionResult", "Options", "PassoptError", "Result", "optimise_file", "optimise_module"]

_NO_TARGET = 'target triple = "unknown-unknown-unknown"'  # what llvmlite.ir writes unless it is told a target


def optimise_file(
    path: str | os.PathLike[str], flags: Sequence[str] = (), *, options: Options | None = None, plan: str | None = None
) -> Result:
    """The smallest object found for a C, C++, .ll or .bc file, compiled with `flags`. No file is written.

    With `plan`, the JSON text of an earlier result's plan, it replays that and does not search.
    """
    return _optimise(Path(path), None, flags, options, plan)


def optimise_module(
    module: object, flags: Sequence[str] = (), *, options: Options | None = None, plan: str | None = None
) -> Result:
    """As `optimise_file`, for IR text, bitcode, or a module of `llvmlite.ir` or `llvmlite.binding`."""
    if isinstance(module, bytes | bytearray):
        ir = bytes(module)
    elif isinstance(module, str) or hasattr(module, "triple"):
        ir = str(module).replace(_NO_TARGET, "", 1).encode()
    else:
        raise InputError(f"a {type(module).__name__} is not IR text, bitcode or an llvmlite module")
    return _optimise(ir, "ir", flags, options, plan)


def _parse_plan(text: str) -> Plan:
    try:
        document = json.loads(text.encode())
    except (ValueError, RecursionError) as error:
        raise InputError(f"the plan is not valid JSON: {error}") from error
    return parse_plan(document, "the text")


def _optimise(
    source: Path | bytes, language: str | None, flags: Sequence[str], options: Options | None, plan: str | None
) -> Result:
    if isinstance(flags, str):
        raise InputError("flags takes a list of words, not one string")
    with Optimiser(options or Options()) as optimiser:
        return optimiser.optimise(source, flags, plan=None if plan is None else _parse_plan(plan), language=language)
