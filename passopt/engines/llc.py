"""A program that writes an object as `llc` does, with nothing but a libLLVM, for toolchains that ship no more.

Its words are the library, each option behind `-mllvm`, and then `-c INPUT OUTPUT`. It prints the stack frames as JSON.
The C API's target machines lack most options, so two C++ functions make one from the options that `llc` has.
"""

import json
import re
import sys
from ctypes import Structure, c_char, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from itertools import pairwise
from pathlib import Path

from passopt.engines import c_api
from passopt.engines.interface import LlvmError
from passopt.engines.llvm_module import Llvm

_REGISTER_OPTIONS = "_ZN4llvm7codegen20RegisterCodeGenFlagsC1Ev"
_CREATE_MACHINE = "_ZN4llvm7codegen28createTargetMachineForTripleENS_9StringRefENS_15CodeGenOptLevelE"
_FRAME_REPORT = re.compile(r"stack frame size \((\d+)\).* in function '(.*)'")


class _ExpectedMachine(Structure):
    """An `Expected<unique_ptr<TargetMachine>>`. The spare bytes make ctypes return it through memory, as C++ does."""

    _fields_ = (("machine", c_void_p), ("rest", c_char * 32))


def _machine(llvm: Llvm, triple: bytes) -> int:
    if not (create := getattr(llvm.api, _CREATE_MACHINE, None)):
        raise LlvmError("this libLLVM cannot make a target machine from options")
    llvm.machine(triple, False)  # it fails for an unknown target, with LLVM's own words
    create.restype, create.argtypes = _ExpectedMachine, (c_char_p, c_size_t, c_int)
    return int(create(triple, len(triple), c_api.CODEGEN_DEFAULT).machine)


def compile_module(library: str, options: list[str], bitcode: bytes) -> tuple[bytes, dict[str, int]]:
    """Return the object for `bitcode` and each function's bytes of stack. Call it once in a process."""
    llvm = Llvm(library)
    getattr(llvm.api, _REGISTER_OPTIONS)(create_string_buffer(1))
    llvm.configure(options)
    with llvm.parse(bitcode) as module:
        frames = dict.fromkeys(map(module.name, module.definitions()), 0)
        for function in module.definitions():
            module.add_attribute(function, b"warn-stack-size", b"0")
        content = module.emit(c_api.OBJECT_FILE, _machine(llvm, module.triple()))
    reports = filter(None, (_FRAME_REPORT.search(text) for _, text in llvm.diagnostics))
    return content, frames | {report[2]: int(report[1]) for report in reports}


def main(library: str, *words: str) -> None:
    if words[-3:-2] != ("-c",):  # the caller only asks whether the options are known, and libLLVM skips any other
        return
    options = [option for word, option in pairwise(words) if word == "-mllvm"]
    try:
        content, frames = compile_module(library, options, Path(words[-2]).read_bytes())
    except LlvmError as error:
        sys.exit(str(error))
    Path(words[-1]).write_bytes(content)
    print(json.dumps(frames))


if __name__ == "__main__":
    main(*sys.argv[1:])
