"""clang as lld's code generator: the same settings, and none of those that clang's driver would add."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from passopt.compiler.invocation import expand, read_frames, run_program
from passopt.compiler.toolchain import Compiler, mllvm_flags, taken_by
from passopt.engines.survey import ModuleHeader
from passopt.errors import CompileFailure
from passopt.launcher.links.lld import Lld
from passopt.objects.object_file import ObjectFile, read_object

# Only a linker knows these options of LLVM's. The front end has its own spellings.
_SPELLINGS = {
    r"-(function|data)-sections(=.*)?": "",  # lld has them on whatever it is told
    r"-emulated-tls(=1)?": "-femulated-tls",
    r"-emulated-tls=0": "",
    r"-enable-tlsdesc": "-enable-tlsdesc",
    r"-stack-size-section": "-fstack-size-section",
    r"-debugger-tune=(.*)": r"-debugger-tuning=\1",
}


def _spelling(option: str) -> str | None:
    found = (match.expand(flag) for pattern, flag in _SPELLINGS.items() if (match := re.fullmatch(pattern, option)))
    return next(found, None)


@dataclass(frozen=True)
class CodeGenerator:
    """Writes objects from IR as lld does. That it does is checked, by the null plan."""

    compiler: Compiler
    front_end: tuple[str, ...]  # `clang -cc1` for the target
    settings: tuple[str, ...]
    driver_flags: tuple[str, ...]  # the nearest that the driver has, by which the compile is judged

    @classmethod
    def like(cls, lld: Lld, compiler: Compiler, header: ModuleHeader, position_independent: bool) -> "CodeGenerator":
        given = list(lld.values("mllvm", "plugin-opt"))
        options = [each for each in given if each.startswith("-")]
        forwarded = mllvm_flags(each for each in options if _spelling(each) is None)
        levels = [word[-1] for word in lld.words if re.fullmatch(r"--?(plugin-opt=|lto-)O\d", word)]
        chosen = [word[-1] for word in lld.words if re.fullmatch(r"--?lto-CGO\d", word)]
        shared = (
            "-ffunction-sections",
            "-fdata-sections",
            *([f"-mcmodel={header.code_model}"] * bool(header.code_model)),
        )
        settings = (
            f"-O{chosen[-1] if chosen else max('2', ''.join(levels[-1:]))}",
            *("-faddrsig", "-mrelocation-model", "pic" if position_independent else "static"),
            *(word for each in given if each.startswith("mcpu=") for word in ("-target-cpu", each[5:])),
            *(("-target-abi", header.abi) if header.abi else ()),
            *filter(None, map(_spelling, options)),
        )
        flags = (f"--target={header.triple}", "-fPIC" if position_independent else "-fno-pic", *shared, *forwarded)
        program = expand(compiler, flags, b"", "ir").front_ends[0][0]  # the compiler may be a wrapper
        return cls(compiler, (program, "-cc1", "-triple", header.triple), (*settings, *shared, *forwarded), flags)

    def generate(
        self, bitcode: bytes, backend: Sequence[str] = (), more: Sequence[str] = ()
    ) -> tuple[ObjectFile, bytes]:
        """Return the object for `bitcode`, with no IR pass, and the log. Raises CompileFailure."""
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            source, output, report = (Path(scratch, name) for name in ("in.bc", "out.o", "out.su"))
            source.write_bytes(bitcode)
            options = (
                *mllvm_flags((*taken_by(self.compiler, tuple(backend)), *more)),
                *self.settings,
            )  # the user's win
            files = ("-stack-usage-file", str(report), "-o", str(output), str(source))
            done = run_program([*self.front_end, "-emit-obj", "-disable-llvm-passes", "-w", *options, *files])
            if done.returncode:
                first = done.stderr.decode(errors="replace").replace(f"{scratch}/", "").strip().partition("\n")[0]
                raise CompileFailure("error" if done.returncode == 1 else "crash", first[:500] or "clang failed")
            return read_object(output.read_bytes(), read_frames(report)), done.stderr
