"""What lld's own LTO does with a link: the modules that it starts from and ends with, its objects, and its image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from passopt.compiler.remarks import inlinings_in
from passopt.errors import PassoptError
from passopt.launcher.calls import Declined
from passopt.launcher.links.image import Image
from passopt.launcher.links.inputs import copy_input, file_of
from passopt.launcher.links.lld import Lld, Run, mirrored, remapping
from passopt.launcher.links.overflow import LENIENT, roomier
from passopt.launcher.links.relinker import deleting_options
from passopt.launcher.results import LinkFails
from passopt.storage import Stamp, stamp

START, END = "2.internalize.bc", "5.precodegen.bc"  # of the files of --save-temps


@dataclass(frozen=True)
class LinkInputs:
    """All that a link reads."""

    resolutions: dict[str, list[tuple[str, str]]]
    stamps: dict[str, Stamp]
    thin: bool  # some of the bitcode is for ThinLTO

    @property
    def unchanged(self) -> bool:
        return all(stamp(path) == old for path, old in self.stamps.items())

    @property
    def visible(self) -> set[str]:
        """The symbols that bitcode defines and something else uses: native code, a script, --wrap or the loader."""
        found = (each for symbols in self.resolutions.values() for each in symbols)
        return {symbol for symbol, flags in found if "p" in flags and ("x" in flags or "r" in flags)}


@dataclass(frozen=True)
class LtoModule:
    """The merged module of full LTO, or one module of ThinLTO."""

    start: bytes  # once lld has resolved and internalised its symbols
    optimised: bytes  # after lld's passes
    object: bytes
    inlinings: frozenset[tuple[str, str]]
    merged_path: Path | None  # where `start` lies, for the module of full LTO


def failure_of(run: Run) -> PassoptError:
    return LinkFails(f"the link fails: {next(iter(run.errors), 'lld gave no reason')[:200]}")


def find_inputs(lld: Lld, scratch: Path) -> LinkInputs:
    """Have lld resolve the link's symbols, with no optimisation. Raises Declined if it takes no bitcode."""
    objects = scratch / "probe" / "object"
    run = lld.run(objects.parent, *deleting_options(scratch), "--save-temps=resolution", f"--lto-obj-path={objects}")
    if not (resolutions := run.resolutions):
        raise Declined("the compiler failed" if run.failed else "no input of the link is bitcode")
    if not objects.exists():
        raise Declined("the compiler failed")
    stamps = {path: stamp(path) for path in (*map(file_of, resolutions), *run.files_read)}
    return LinkInputs(resolutions, stamps, thin=Path(f"{objects}1").exists())


def use_order_options(lld: Lld) -> list[str]:
    """Return the option that saves the order of each value's uses, which steers the code generator, if lld has it."""
    return ["--mllvm=-preserve-bc-uselistorder"] if lld.major >= 22 else []


def _copies(files: Sequence[str], folder: Path) -> list[str]:
    """Return options that make lld read `files` from `folder`, since it saves ThinLTO's modules beside its inputs."""
    options = []
    for number, path in enumerate(files):
        copy_input(path, str(copy := mirrored(path, folder / f"{number:06}")))
        # A remapped archive would keep its name, which one that a script names does not.
        (script := folder / f"{number}.ld").write_bytes(b'INPUT("%b")' % bytes(copy))
        options.append(remapping(path, script))
    return options


def _saved(run: Run, prefix: str, task: int, remarks: str) -> LtoModule:
    start, record = Path(f"{prefix}.{START}"), run.folder / remarks
    return LtoModule(
        start.read_bytes(),
        Path(f"{prefix}.{END}").read_bytes(),
        (run.folder / f"object{task or ''}").read_bytes(),
        frozenset(inlinings_in(record.read_bytes())),
        None if task else start,
    )


def run_lto(lld: Lld, inputs: LinkInputs, scratch: Path) -> tuple[Image, list[LtoModule], list[str]]:
    """Return the image of the user's link, its modules, and the options under which it links even if it overflows.

    The first module is that of full LTO, which may be empty.
    """

    def saving(name: str, *more: str) -> Run:
        folder = scratch / name
        options = (
            *(f"--save-temps={stage}" for stage in ("resolution", "internalize", "precodegen")),
            *("--opt-remarks-filename", str(folder / "remarks"), "--opt-remarks-format", "yaml"),
            *("--opt-remarks-passes", "^inline$", f"--lto-obj-path={folder / 'object'}", *use_order_options(lld)),
        )
        return lld.run(folder, *options, *more)

    def plainly(name: str, *more: str) -> Run:
        return lld.run(scratch / name, *more)

    # The folders' names are as long as the relinker's, since a shared library may hold its own path.
    lenient, as_typed = list(LENIENT), plainly if inputs.thin else saving
    if (own := as_typed("theirs", *lenient)).failed and (room := roomier(own, scratch / "scripts")):
        own = as_typed("larger", *(lenient := lenient + room))
    if own.failed:
        raise failure_of(own)
    run, thin = own, []
    if inputs.thin:
        copies = _copies(list(dict.fromkeys(map(file_of, inputs.resolutions))), scratch / "inputs")
        run = saving("copied", *lenient, *copies)
        thin = [name for name in run.resolutions if Path(f"{name}.{START}").exists()]
    modules = [_saved(run, name, task, f"remarks.thin.{task}.yaml") for task, name in enumerate(thin, 1)]
    return Image(own), [_saved(run, f"{run.output}.0", 0, "remarks"), *modules], lenient
