"""Which functions of the source each function of a module holds code of, as its debug information tells."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from ctypes import byref, c_uint, string_at
from functools import cache
from typing import TYPE_CHECKING

from msgspec import Struct

from passopt.engines import c_api

if TYPE_CHECKING:
    from passopt.engines.llvm_module import Module

_SCOPE, _NAME, _LINKAGE_NAME = 1, 2, 3  # the operands of a subprogram. A lexical block has the first too


class Origin(Struct, frozen=True, array_like=True):
    """A function of the source, and a function of the module that is it or has inlined it."""

    symbol: str
    file: str
    holder: str
    callees: frozenset[str]  # that this code still calls


def _text(read: Callable[..., int | None], node: int) -> str:
    start = read(node, byref(length := c_uint()))
    return string_at(start, length.value).decode(errors="replace") if start else ""


def origins_in(module: "Module") -> Iterator[Origin]:
    """Yield the origins of every function that has debug information."""
    api, context = module.api, module.api.LLVMGetModuleContext(module.handle)

    @cache
    def source_of(scope: int) -> tuple[str, str]:
        node = api.LLVMMetadataAsValue(context, scope)
        if api.LLVMGetMetadataKind(scope) in c_api.LEXICAL_BLOCKS:
            return source_of(api.LLVMValueAsMetadata(api.LLVMGetOperand(node, _SCOPE)))
        name = api.LLVMGetOperand(node, _LINKAGE_NAME) or api.LLVMGetOperand(node, _NAME)
        file, parts = api.LLVMDIScopeGetFile(scope), (api.LLVMDIFileGetDirectory, api.LLVMDIFileGetFilename)
        path = os.path.join("", *(_text(part, file) for part in parts if file))
        return _text(api.LLVMGetMDString, name) if name else "", path

    @cache
    def sources_at(location: int | None) -> tuple[tuple[str, str], ...]:
        if not location:
            return ()
        return source_of(api.LLVMDILocationGetScope(location)), *sources_at(api.LLVMDILocationGetInlinedAt(location))

    for function in module.definitions():
        own = api.LLVMGetSubprogram(function)
        callees = defaultdict[tuple[str, str], set[str]](set, {source_of(own): set()} if own else {})
        for instruction in module.instructions(function):
            is_call = api.LLVMGetInstructionOpcode(instruction) in (c_api.CALL, c_api.INVOKE)
            callee = is_call and api.LLVMIsAGlobalValue(api.LLVMGetCalledValue(instruction))
            for source in sources_at(api.LLVMInstructionGetDebugLoc(instruction)):
                callees[source].update([module.name(callee)] if callee else ())
        yield from (Origin(*source, module.name(function), frozenset(names)) for source, names in callees.items())
