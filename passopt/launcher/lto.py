"""Full LTO with lld: optimise the merged module, link again, and keep the smaller image."""

import os
import re
import tempfile
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from msgspec import structs

from passopt.compiler.remarks import inlinings_in
from passopt.compiler.toolchain import mllvm_flags
from passopt.compiler.unit import Unit
from passopt.driver.settings import Exclusions, Settings, load_settings
from passopt.errors import PassoptError
from passopt.launcher.baseline import build_baseline
from passopt.launcher.calls import Call, Declined
from passopt.launcher.lld import Image, LldCommand, lld_command
from passopt.launcher.plans import Order, conclude, order_for
from passopt.launcher.results import CallResult, kept_after, recall, remember, result_key, rewrite
from passopt.launcher.units import open_driver, optimise
from passopt.objects.object_file import ObjectFile, read_object

_EXCLUSIONS = "LTO cannot honour the exclusions in passopt.toml"
_NOT_FOR_CODE_GENERATION = ("-flto", "-fwhole-program", "-fvirtual-function", "-mllvm=")
# The driver makes these from flags that the compiler is given too, and only a linker knows them.
_FROM_A_FLAG = re.compile(r"-((function|data)-sections|emulated-tls|enable-tlsdesc|stack-size-section|debugger-tune)")


@dataclass(frozen=True)
class _MergedUnit(Unit):
    after_lto: bytes = b""
    remarks: bytes = b""  # of lld's inliner

    from_linker = True

    def inlinings(self) -> set[tuple[str, str]]:
        return inlinings_in(self.remarks)

    @property
    def optimised_bitcode(self) -> bytes:
        return self.after_lto


class _Relinker:
    """The user's link, with one native object in place of its bitcode."""

    def __init__(self, lld: LldCommand, scratch: Path, output: bytes) -> None:
        self.lld, self.scratch, self.links = lld, scratch, 0
        # All of --save-temps would write beside the inputs if any of them were ThinLTO, so look first.
        saved = scratch / "probe" / "merged.lto.o"
        self.baseline = lld.run(saved.parent, "--save-temps=resolution", f"--lto-obj-path={saved}")
        if self.baseline.content != output:
            raise PassoptError("the link gives other bytes each time")
        if not saved.exists():
            raise PassoptError("no input of the link is bitcode")
        if len(list(saved.parent.glob("merged.lto.o*"))) > 1:
            raise PassoptError("some inputs of the link are ThinLTO")
        self.object = saved.read_bytes()
        listing = os.fsdecode(Path(f"{self.baseline.path}.resolution.txt").read_bytes())
        self.bitcode_files = {line for line in listing.splitlines() if not line.startswith("-r=")}
        # The control: with lld's own object, the new command line must give the same program.
        for self.last in (True, False):
            control = self.link(self.object)
            if control and control.other_sections == self.baseline.other_sections:
                return
        raise PassoptError("another link would change which archive members it takes, or the order of constructors")

    def modules(self, llvm_major: int) -> tuple[bytes, bytes, bytes]:
        """Return the merged module after internalisation and after lld's own passes, and its inliner's remarks."""
        record = self.scratch / "remarks.yaml"
        remarks = ("--opt-remarks-filename", str(record), "--opt-remarks-passes", "inline")
        saving = ("--save-temps=internalize", "--save-temps=precodegen")
        # The order of each value's uses steers the code generator. An older lld cannot save it, so the null plan
        # may differ in a register, and the link is then left alone.
        order = ("-mllvm", "-preserve-bc-uselistorder") if llvm_major >= 22 else ()
        image = self.lld.run(self.scratch / "modules", *saving, *order, *remarks)
        merged, optimised = (Path(f"{image.path}.0.{n}.bc").read_bytes() for n in ("2.internalize", "5.precodegen"))
        # Only lld's own pipeline can lower the tests of whole-program devirtualisation.
        start = optimised if b"type.test" in merged or b"type.checked" in merged else merged
        return start, optimised, record.read_bytes()

    def link(self, content: bytes) -> Image | None:
        self.links += 1
        native = self.scratch / f"{self.lld.name}.lto.o"  # linker scripts may know it by this name
        native.write_bytes(content)
        command = self.lld.with_object(native, self.bitcode_files, self.last)
        try:
            image = command.run(self.scratch / f"link{self.links}", "--save-temps=resolution")
        except PassoptError:
            return None
        more_bitcode = Path(f"{image.path}.resolution.txt")
        if more_bitcode.exists() and more_bitcode.stat().st_size:
            return None
        return image if image.constructors == self.baseline.constructors else None


def _code_generation_flags(call: Call, lld: LldCommand) -> tuple[str, ...]:
    """Flags with which the compiler writes an object as lld would."""
    model = "-fPIC" if "-shared" in lld.words else "-fPIE" if {"-pie", "--pie"} & {*lld.words} else "-fno-pic"
    # The driver hands no -mllvm of its own command line to the linker.
    own = [
        flag
        for before, flag in pairwise(("", *call.flags))
        if "-mllvm" not in (before, flag) and not flag.startswith(_NOT_FOR_CODE_GENERATION)
    ]
    forwarded = mllvm_flags(option for option in lld.llvm_options if not _FROM_A_FLAG.match(option))
    return ("-Oz", *own, *forwarded, model, "-ffunction-sections", "-fdata-sections")


def _has_exclusions_beside_sources(bitcode_files: set[str], triple: str) -> bool:
    """Return whether a passopt.toml above a source of the link excludes anything, wherever the build's folder is."""
    # Bitcode's string table has the source's name after the triple. Symbols follow it, so only its folder is sure.
    after_triple = re.compile(re.escape(triple.encode()) + rb"([^\0]{0,4096}/)")
    files = {name if os.path.isfile(name) else name.rpartition("(")[0] for name in bitcode_files}  # lib.a(x.o at 8)
    folders = {
        found for file in filter(os.path.isfile, files) for found in after_triple.findall(Path(file).read_bytes())
    }
    return any(load_settings(os.fsdecode(folder + b"source")).config.exclude != Exclusions() for folder in folders)


def _optimise_module(call: Call, settings: Settings, order: Order, relinker: _Relinker) -> tuple[CallResult, bool]:
    """The object to link, and whether it came from the cache."""
    config = settings.config
    with open_driver(call, settings) as (driver, compiler, pool):
        merged, after_lto, remarks = relinker.modules(compiler.major)
        header = pool.read(merged)
        if _has_exclusions_beside_sources(relinker.bitcode_files, header.triple):
            return CallResult(fallback=_EXCLUSIONS), False
        target = (f"--target={header.triple}", *([f"-mabi={header.abi}"] if header.abi else []))
        code_model = [f"-mcmodel={header.code_model}"] if header.code_model else []
        flags = (*target, *_code_generation_flags(call, relinker.lld), *code_model)
        key = result_key(config, merged, relinker.object, repr(flags), compiler.identity, order.identity)
        if hit := recall(config, key):
            return hit, True
        functions = pool.survey(merged)
        for_speed = {function.name for function in functions if "optsize" not in function.attributes}
        if len(for_speed) == len(functions):
            return CallResult(fallback="no input of the link was compiled with -Os or -Oz"), False
        frames: dict[str, int] = {}
        baseline = replace(read_object(relinker.object), frames=frames)
        unit = _MergedUnit(call.output, compiler, flags, merged, baseline, after_lto=after_lto, remarks=remarks)
        frames.update(unit.null_object.frames)  # lld does not report its own
        result = optimise(driver, unit, pool, order, for_speed.__contains__ if for_speed else None)
    remember(config, key, result)
    return result, False


def _exports(image: ObjectFile) -> set[tuple[str, str, str]]:
    return {(n, s.binding, s.visibility) for n, s in image.defined.items() if s.binding != "local"}


def _shrink(call: Call, settings: Settings, order: Order, lld: LldCommand, own: bytes) -> tuple[CallResult, bool]:
    """Return the result, whose content is the image, and whether its search came from the cache."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        relinker = _Relinker(lld, Path(scratch), own)
        result, cached = _optimise_module(call, settings, order, relinker)
        before = read_object(relinker.baseline.content)
        kept = structs.replace(result, baseline_bytes=before.size, size=before.size)
        if result.fallback:
            return kept, cached
        if not (image := relinker.link(result.content)):
            return structs.replace(kept, fallback="the smaller module did not link alike"), cached
    after = read_object(image.content)
    if _exports(after) != _exports(before) or after.undefined - before.undefined:
        return structs.replace(kept, fallback="the smaller image has other exported symbols"), cached
    if after.size >= before.size and not order.forced:
        return structs.replace(kept, fallback="the image was no smaller"), cached
    if lld.map_file and os.path.isfile(lld.map_file):
        rewrite(lld.map_file, os.fsencode(image.map_text.replace(f"{scratch}/", "")))
    return structs.replace(kept, content=image.content, size=after.size), cached


def link(call: Call, settings: Settings) -> None:
    if settings.config.exclude.files or settings.config.exclude.functions:
        # By now an excluded function may have been inlined anywhere, and no function knows its file.
        raise Declined(_EXCLUSIONS)
    lld = lld_command(call)
    baseline = build_baseline(call)
    order = order_for(call, settings)
    result, cached = CallResult(fallback=order.refusal), False
    if not order.refusal:
        try:
            result, cached = _shrink(call, settings, order, lld, baseline.content)
        except Exception as error:
            result = kept_after(error)
    baseline.deliver(call, None if result.fallback else result.content)
    conclude(call, settings, result, cached)
