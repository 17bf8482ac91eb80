"""Merging the modules of ThinLTO into one, as full LTO would have, so that one search sees the whole program."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import count, filterfalse
from pathlib import Path

from msgspec.structs import replace

from passopt.compiler.invocation import run_program
from passopt.engines.names import PROMOTED, ModuleNames
from passopt.engines.pool import EnginePool
from passopt.errors import PassoptError
from passopt.launcher.links.lld import Lld
from passopt.launcher.links.modules import LtoModule, use_order_options
from passopt.objects.object_file import ObjectFile, read_object

_FIRST_NUMBER = 1000  # LLVM numbers the copies that it makes from 1


def _check_assembly(objects: Sequence[ObjectFile], names: Sequence[ModuleNames]) -> None:
    """Refuse a label that is local to one module's assembly, and would capture another module's symbol."""
    for built, own in zip(objects, names, strict=True):
        local = {name for name, each in built.defined.items() if each.binding == "local"}
        labels = (local & own.assembly) - own.local - own.shared
        for other in names if labels else ():
            if other is not own and (shared := labels & (other.shared | other.assembly)):
                raise PassoptError(f"ThinLTO's modules cannot be merged: assembly has a label {min(shared)}")


def new_names(modules: Sequence[LtoModule], names: Sequence[ModuleNames]) -> list[dict[str, str]]:
    """Return for each module the names that its static symbols get, which no other symbol of the link has.

    The linker would choose such names itself, but others for the optimised modules than for the ones before.
    """
    objects = [read_object(module.object) for module in modules]
    # Most words of assembly are registers and instructions, which its object has no symbol for.
    names = [replace(each, assembly=each.assembly & built.symbols) for each, built in zip(names, objects, strict=True)]
    _check_assembly(objects, names)
    taken = {name for each in names for name in each.local | each.shared | each.assembly}
    fixed = {name for each in names for name in each.shared | (each.assembly - each.local) if PROMOTED not in name}
    statics = defaultdict(list)  # by name in the source: the module, or -1 if promoted, and the name now
    for name in dict.fromkeys(name for each in names for name in sorted(each.local | each.shared) if PROMOTED in name):
        statics[name.partition(PROMOTED)[0]].append((-1, name))
    for number, each in enumerate(names):
        for name in sorted(name for name in each.local if PROMOTED not in name):
            statics[name].append((number, name))
    renamed: list[dict[str, str]] = [{} for _ in names]
    for plain, holders in statics.items():
        free = filterfalse(taken.__contains__, (f"{plain}.{serial}" for serial in count(_FIRST_NUMBER)))
        pinned = [holder for holder in holders if holder[0] >= 0 and plain in names[holder[0]].assembly]
        if len(pinned) + (plain in fixed) > 1:
            raise PassoptError(f"ThinLTO's modules cannot be merged: assembly names a static {plain}, one of several")
        for number, name in (holder for holder in holders if holder not in pinned):
            new = plain if len(holders) == 1 and plain not in fixed else next(free)
            for mapping in renamed if number < 0 else [renamed[number]]:
                mapping[name] = new
    return renamed


def not_merged(messages: bytes, folder: Path) -> PassoptError:
    """Return the error for a linker that said `messages` when it was to merge the modules in `folder`."""
    cause = messages.decode(errors="replace").replace(f"{folder}/", "").partition("error: ")[2]
    return PassoptError(f"ThinLTO's modules cannot be merged: {cause.partition(chr(10))[0][:200]}")


def merge(
    link: Callable[[Sequence[str], Collection[str], Path], bytes],
    pool: EnginePool,
    modules: Sequence[bytes],
    renamed: Sequence[Mapping[str, str]],
    visible: Collection[str],
    folder: Path,
) -> bytes:
    """Return one module for `modules`, in which only the `visible` symbols are external.

    `link` runs lld, which knows what else must stay: the routines that code generation may call, for one.
    """

    def prepared(number: int) -> str:
        own = {old: new for old, new in renamed[number].items() if old.encode() in modules[number]}
        (path := folder / f"{number}.bc").write_bytes(pool.for_merging(modules[number], own))
        return str(path)

    folder.mkdir()
    return link(list(pool.threads.map(prepared, range(len(modules)))), visible, folder)


def link_modules(lld: Lld, inputs: Sequence[str], visible: Collection[str], folder: Path) -> bytes:
    """Return the bitcode files as one module, in which only the `visible` symbols are external."""
    script, merged = folder / "visible.ld", folder / "merged.bc"
    quoted = " ".join(f'"{name}"' for name in sorted(visible))
    versions = {name.rpartition("@")[2] for name in visible if "@" in name}  # from .symver, and lld wants them defined
    nodes = " ".join(["passopt { local: *; };", *(f"{version} {{}};" for version in sorted(versions))])
    script.write_text(f"EXTERN({quoted}) VERSION {{ {nodes} }}", "utf-8", "surrogateescape")
    options = ("-shared", "--plugin-opt=emit-llvm", "--lto-newpm-passes=globaldce", *use_order_options(lld))
    if (done := run_program([lld.words[0], *inputs, str(script), *options, "-o", str(merged)])).returncode:
        raise not_merged(done.stderr, folder)
    return merged.read_bytes()
