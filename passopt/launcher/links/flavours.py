"""The steps of a link that differ between lld's flavours: ld.lld for ELF, and wasm-ld."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from passopt.launcher.links import modules, thin, wasm_ld
from passopt.launcher.links.image import Image
from passopt.launcher.links.lld import Lld
from passopt.launcher.links.modules import LinkInputs, LtoModule
from passopt.launcher.links.relinker import ElfRelinker, Relinker, RelinkSetup
from passopt.launcher.links.wasm_relinker import WasmRelinker


class Flavour(NamedTuple):
    """Each step has the contract of the one for ELF."""

    find_inputs: Callable[[Lld, Path], LinkInputs]
    run_lto: Callable[[Lld, LinkInputs, Path], tuple[Image, list[LtoModule], list[str]]]
    link_modules: Callable[[Lld, Sequence[str], Collection[str], Path], bytes]
    relinker: Callable[[RelinkSetup], Relinker]


_ELF = Flavour(modules.find_inputs, modules.run_lto, thin.link_modules, ElfRelinker)
_WASM = Flavour(wasm_ld.find_inputs, wasm_ld.run_lto, wasm_ld.link_modules, WasmRelinker)


def flavour_of(lld: Lld) -> Flavour:
    return _WASM if lld.links_wasm else _ELF
