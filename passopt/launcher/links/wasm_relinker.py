"""The user's own link of WebAssembly, with a given object in the place of the one that LTO would make.

wasm-ld cannot be told to delete what LTO is given. So each bitcode input is stood in for by its twin for ThinLTO, which
has the same symbols. The cache then holds our object for the first twin, and nothing for the others.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from passopt.compiler.command import with_response_files
from passopt.errors import PassoptError
from passopt.launcher.calls import Call
from passopt.launcher.links.inputs import file_of, first_module, member_name, members, read_inputs, write_archive
from passopt.launcher.links.lld import Run
from passopt.launcher.links.relinker import Relinker, RelinkSetup, for_linker, run_front_end
from passopt.launcher.links.wasm_ld import (
    QUICK_LTO,
    WasmImage,
    code_and_data,
    run_wasm_ld,
    stand_in_paths,
    with_stand_ins,
)
from passopt.objects.object_file import read_object

_KIND_OF_LTO = re.compile(rb'(?m)^(!\d+ = !\{i32 \d+, !")(ThinLTO|EnableSplitLTOUnit)(?=")')
_SLOT = b'!wasm.custom_sections = !{!999999999}\n!999999999 = !{!"passopt", !"\\00passopt slot %d\\00"}\n'


def _twins(modules: Sequence[bytes], front_end: Sequence[str], folder: Path) -> list[bytes]:
    """Return each module as one for ThinLTO, whose object tells its number."""
    folder.mkdir()
    paths = [folder / f"{number}.bc" for number in range(len(modules))]
    texts = [path.with_suffix(".ll") for path in paths]
    for path, module in zip(paths, modules, strict=True):
        path.write_bytes(first_module(module))
    run_front_end([*front_end, "-disable-llvm-passes", "-emit-llvm", *map(str, paths)])
    for number, text in enumerate(texts):
        text.write_bytes(_KIND_OF_LTO.sub(rb"\1was \2", text.read_bytes()) + _SLOT % number)
    run_front_end([*front_end, "-emit-llvm-bc", "-flto=thin", *map(str, texts)])
    return [path.read_bytes() for path in paths]


class WasmRelinker(Relinker):
    """Links with twins in the place of the bitcode."""

    def __init__(self, setup: RelinkSetup) -> None:
        super().__init__(setup)
        modules = read_inputs(inputs := setup.inputs).values()
        twins = dict(zip(inputs, _twins([*modules], setup.front_end, setup.scratch / "thin"), strict=True))
        self._stand_ins = stand_in_paths(dict.fromkeys(map(file_of, inputs)), setup.scratch / "twins")
        for path, twin in self._stand_ins.items():
            if path in twins:
                twin.write_bytes(twins[path])
            else:
                write_archive(twin, ((m.name, twins.get(member_name(path, m)) or m.read()) for m in members(path)))
        self.options += QUICK_LTO
        self._fill_cache(len(inputs))

    def _link(self, folder: Path, *more: str) -> Run:
        return run_wasm_ld(self._lld, folder, self._stand_ins, *self.options, *more)

    def image(self, run: Run) -> WasmImage:
        return WasmImage(self._lld, run)

    def command(self, call: Call) -> list[str]:
        given = with_stand_ins(with_response_files(call.words[len(call.command) :]), self._lld, self._stand_ins)
        return [*call.command, *given, *for_linker(call, self.options)]

    def confirm(self, output: str) -> None:
        """Compare the code, since an input that a wrapper or a config file adds to the command has had no twin."""
        if code_and_data(read_object(Path(output).read_bytes())) != code_and_data(self.image(self._run()).finished):
            raise PassoptError("the command does not write the module that was checked")

    def as_typed(self, report: bytes) -> bytes:
        output = os.fsencode(self._lld.output)
        report = report.replace(os.path.basename(output) + b".lto..o", output + b".lto.o")  # the cache knows no input
        for path, twin in self._stand_ins.items():
            report = report.replace(bytes(twin), os.fsencode(path))
        return report
