"""The names in a module, for whoever joins it to others at a link."""

import re
from typing import TYPE_CHECKING

from msgspec import Struct

from passopt.engines import c_api
from passopt.engines.survey import QUOTED, symbol_name

if TYPE_CHECKING:
    from passopt.engines.llvm_module import Module

PROMOTED = ".llvm."  # ThinLTO adds this and its module's hash to a static symbol that another module uses

_ASSEMBLY = re.compile(rb' asm [a-z ]*"([^"]*)"|%s' % QUOTED)
_SOURCE = re.compile(rb"^source_filename = (.*)", re.MULTILINE)


class ModuleNames(Struct, frozen=True):
    """A module's symbols, and the words that its assembly may mean as symbols."""

    source: str  # the path that it was compiled from
    local: frozenset[str]
    shared: frozenset[str]  # the symbols that are not local, defined or not
    functions: frozenset[str]  # those that it defines
    aliases: dict[str, str]  # with what each stands for
    assembly: frozenset[str]  # every word of its assembly, inline or not
    has_module_assembly: bool
    never_returning: frozenset[str]  # the functions that are marked so, defined or not


def _symbols(module: "Module") -> list[tuple[int, str, bool]]:
    """Return each symbol with its name, and whether it is local."""
    members = (each for kind in ("Function", "Global", "GlobalAlias", "GlobalIFunc") for each in module.members(kind))
    local = (c_api.INTERNAL, c_api.PRIVATE)
    return [(each, module.name(each), module.api.LLVMGetLinkage(each) in local) for each in members]


def module_names(module: "Module") -> ModuleNames:
    """Return the names in a module that has no debug information."""
    symbols, text = _symbols(module), module.text()
    assembly = symbol_name(b" ".join(filter(None, _ASSEMBLY.findall(text))))
    aliases, functions = module.members("GlobalAlias"), module.members("Function")
    return ModuleNames(
        source=symbol_name(found[1]) if (found := _SOURCE.search(text)) else "",
        local=frozenset(name for _, name, local in symbols if local and name),
        shared=frozenset(name for _, name, local in symbols if not local),
        functions=frozenset(map(module.name, module.definitions())),
        aliases={module.name(each): module.name(module.api.LLVMAliasGetAliasee(each)) for each in aliases},
        assembly=frozenset(re.findall(r"[A-Za-z_][\w.]*", assembly)),
        has_module_assembly=b"\nmodule asm " in text,
        never_returning=frozenset(module.name(each) for each in functions if module.has_attribute(each, b"noreturn")),
    )


def rename_statics(module: "Module", renamed: dict[str, str]) -> None:
    """Give new names to static symbols, whether ThinLTO has promoted them or not."""
    for member, name, local in _symbols(module):
        if name in renamed and (local or PROMOTED in name):
            module.api.LLVMSetValueName2(member, new := renamed[name].encode(), len(new))


def make_static(module: "Module", names: frozenset[str]) -> None:
    """Give internal linkage to those of `names` that the module defines, other than weak ones."""
    api = module.api
    for member, name, _ in _symbols(module):
        if name in names and not api.LLVMIsDeclaration(member) and api.LLVMGetLinkage(member) == c_api.EXTERNAL:
            api.LLVMSetLinkage(member, c_api.INTERNAL)
