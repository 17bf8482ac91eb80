"""Whether passopt understands a compile well enough to work on it."""

import re

from passopt.flags import reason_to_decline
from passopt.staging import Staging

_NO_OPTIMISATION = (
    "every function is marked optnone, as in IR from -O0, so no pass can change it: "
    "make the IR with clang -Oz -Xclang -disable-llvm-passes -emit-llvm"
)
# A configuration file, a wrapper script or the IR itself can ask for instrumentation, so the flags may not show it.
_INSTRUMENTATION = re.compile(
    r"__(a|hwa|t|m|n|ty|df)san_init|__sanitizer_cov_.*|__cyg_profile_func_.*|llvm_gcda_.*|__llvm_profile_raw_version"
    r"|_?mcount|__gnu_mcount_nc|__fentry__"
)


def reason_not_to_try(staging: Staging) -> str | None:
    if reason := reason_to_decline(staging.unit.flags):
        return reason
    baseline = staging.unit.baseline
    if hook := min(filter(_INSTRUMENTATION.fullmatch, baseline.symbols), default=None):
        return f"instrumented code needs the compiler's own pipeline: it has {hook}"
    if not (baseline.functions and staging.source.functions):
        return "there are no functions to optimise"
    if all("optnone" in function.attributes for function in staging.source.functions.values()):
        return _NO_OPTIMISATION
    return None
