"""The Python API. `import passopt` gives these names."""

import os
from collections.abc import Sequence
from pathlib import Path

from passopt.driver.driver import Driver, Options
from passopt.driver.result import FunctionResult, Result
from passopt.driver.settings import users_cache
from passopt.errors import InputError, PassoptError
from passopt.plans.plan import parse_plan
from passopt.storage import parse_json

__all__ = ["FunctionResult", "Options", "PassoptError", "Result", "optimise_file", "optimise_module"]

_NO_TARGET = 'target triple = "unknown-unknown-unknown"'  # what llvmlite.ir writes unless it is told a target


def optimise_file(
    path: str | os.PathLike[str], flags: Sequence[str] = (), *, options: Options | None = None, plan: str | None = None
) -> Result:
    """Return the smallest object found for a C, C++, .ll or .bc file, compiled with `flags`. It is not saved.

    With `plan`, the JSON text of an earlier result's plan, it replays that and does not search.
    """
    return _optimise(Path(path), None, flags, options, plan)


def optimise_module(
    module: object, flags: Sequence[str] = (), *, options: Options | None = None, plan: str | None = None
) -> Result:
    """Do as `optimise_file` does, for IR text, bitcode, or a module of `llvmlite.ir` or `llvmlite.binding`."""
    if isinstance(module, bytes | bytearray):
        ir = bytes(module)
    elif isinstance(module, str) or hasattr(module, "triple"):
        ir = str(module).replace(_NO_TARGET, "", 1).encode()
    else:
        raise InputError(f"a {type(module).__name__} is not IR text, bitcode or an llvmlite module")
    return _optimise(ir, "ir", flags, options, plan)


def _optimise(
    source: Path | bytes, language: str | None, flags: Sequence[str], options: Options | None, plan: str | None
) -> Result:
    if isinstance(flags, str):
        raise InputError("flags takes a list of words, not one string")
    parsed = None if plan is None else parse_plan(parse_json(plan, "the plan"), "the text")
    with Driver(options or Options(), users_cache(str(source) if isinstance(source, Path) else "")) as driver:
        return driver.optimise_source(source, flags, plan=parsed, language=language)
