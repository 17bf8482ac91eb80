"""What lld's own LTO does with a link: the modules that it starts from and ends with, its objects, and its image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from passopt.compiler.remarks import inlinings_in
from passopt.errors import PassoptError
from passopt.launcher.calls import Declined
from passopt.launcher.links.image import Image
from passopt.launcher.links.inputs import copy_input, file_of
from passopt.launcher.links.lld import LENIENT, Lld, Run, mirrored
from passopt.launcher.links.relinker import deleting_options
from passopt.storage import Stamp, stamp

_START, _END = "2.internalize.bc", "5.precodegen.bc"  # of the files of --save-temps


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
    return PassoptError(f"the link fails: {next(iter(run.errors), 'lld gave no reason')[:200]}")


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
        if "=" in path:
            raise PassoptError(f"lld cannot read another file in the place of {path}")
        copy_input(path, str(copy := mirrored(path, folder / f"{number:06}")))
        options.append("--remap-inputs=" + re.sub(r"([][*?{}\\])", r"\\\1", path) + f"={copy}")
    return options


def _saved(run: Run, prefix: str, task: int, remarks: str) -> LtoModule:
    start, record = Path(f"{prefix}.{_START}"), run.folder / remarks
    return LtoModule(
        start.read_bytes(),
        Path(f"{prefix}.{_END}").read_bytes(),
        (run.folder / f"object{task or ''}").read_bytes(),
        frozenset(inlinings_in(record.read_bytes())),
        None if task else start,
    )


def run_lto(lld: Lld, inputs: LinkInputs, scratch: Path) -> tuple[Image, list[LtoModule]]:
    """Return the image of the user's link even if it overflows, and its modules. The first is that of full LTO."""
    folder = scratch / "theirs"
    saving = [
        *(f"--save-temps={stage}" for stage in ("resolution", "internalize", "precodegen")),
        *(
            "--opt-remarks-filename",
            str(folder / "remarks"),
            "--opt-remarks-passes",
            "^inline$",
            "--opt-remarks-format",
            "yaml",
        ),
        *(f"--lto-obj-path={folder / 'object'}", *use_order_options(lld), *LENIENT),
    ]
    if inputs.thin:
        saving += _copies(list(dict.fromkeys(map(file_of, inputs.resolutions))), scratch / "inputs")
    run = lld.run(folder, *saving)
    own = lld.run(scratch / "thinly", *LENIENT) if inputs.thin and not run.failed else run
    if run.failed or own.failed:
        raise failure_of(own)
    thin = [name for name in run.resolutions if inputs.thin and Path(f"{name}.{_START}").exists()]
    modules = [_saved(run, name, task, f"remarks.thin.{task}.yaml") for task, name in enumerate(thin, 1)]
    return Image(own), [_saved(run, f"{run.output}.0", 0, "remarks"), *modules]
