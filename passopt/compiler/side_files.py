"""The files beside an object that describe its code: those of -fstack-usage, -gsplit-dwarf and -save-temps."""

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

from passopt.compiler.expansion import NO_DATABASE_ENTRY, Expansion, jobs_in
from passopt.compiler.flags import frame_report_flags, without_side_effects, without_side_files
from passopt.compiler.invocation import run_program
from passopt.compiler.toolchain import Compiler
from passopt.errors import PassoptError

_SCRATCH_MODULE = re.compile(rb"^.*/passopt-\w+/in\.bc(?=:)", re.MULTILINE)


def _for_front_end(option: str, value: str) -> tuple[str, ...]:
    return ("-Xclang", option, "-Xclang", value) if value else ()


@dataclass(frozen=True)
class SideFiles:
    """Where one compilation writes its side files, as clang's driver names them. An empty name stands for none."""

    flags: tuple[str, ...] = ()  # that ask for them
    stack_usage: str = ""
    dwo_name: str = ""  # by which the object refers to its debug information, which may be in the object itself
    dwo: str = ""
    temporaries: tuple[str, ...] = ()  # the preprocessed source and its IR before any pass, and then the assembly

    @classmethod
    def of(
        cls,
        compiler: Compiler,
        flags: Sequence[str],
        source: str,
        language: str,
        output: str,
        directory: Path | None = None,
    ) -> Self:
        """Return the side files that `flags` ask for. Raises PassoptError if the compiler does not name them."""
        others = without_side_files(flags)
        if not (asking := tuple(flag for flag in flags if flag not in others)):
            return cls()
        named = f"./{source}" if source.startswith(("-", "@")) else source
        job = (*NO_DATABASE_ENTRY, "-###", "-c", "-x", language, named, "-o", output)
        listing = run_program([*compiler.command, *without_side_effects(others), *asking, *job], directory)
        if not (expansion := Expansion(jobs_in(listing.stderr), wrapped=False)).front_ends:
            raise PassoptError(f"{compiler.name} does not say where {asking[0]} writes")
        last = [
            "".join(expansion.values(option)[-1:])
            for option in ("-stack-usage-file", "-split-dwarf-file", "-split-dwarf-output")
        ]
        saving = expansion.jobs[:-1] if expansion.values("-save-temps=") else ()
        outputs = (value for each in saving for word, value in pairwise(each) if word == "-o" and value != output)
        return cls(asking, last[0], last[1], last[2], tuple(outputs))

    def __bool__(self) -> bool:
        return bool(self.paths or self.dwo_name)

    @property
    def paths(self) -> list[str]:
        return list(filter(None, (self.stack_usage, self.dwo, *self.temporaries)))

    @property
    def assembly(self) -> str:
        return next((path for path in self.temporaries if path.endswith(".s")), "")

    @property
    def front_end_flags(self) -> tuple[str, ...]:
        """Flags that put into the IR what these files take from the source, such as each function's line."""
        splitting = (flag for flag in self.flags if "split-dwarf" in flag)
        lines = frame_report_flags(os.devnull) if self.stack_usage else ()
        return (*splitting, *_for_front_end("-split-dwarf-file", self.dwo_name), *lines)

    def back_end_flags(self, folder: Path) -> tuple[str, ...]:
        """Return flags that make the code generator write its files into `folder`, under their true names inside."""
        return (
            *_for_front_end("-split-dwarf-file", self.dwo_name),
            *_for_front_end("-split-dwarf-output", self.dwo and str(folder / "out.dwo")),
            *(frame_report_flags(folder / "out.su") if self.stack_usage else ()),
        )

    def collected(self, folder: Path, source: str) -> dict[str, bytes]:
        """Return what `back_end_flags` left in `folder`, by true path. Raises PassoptError if that is not all."""
        files = {}
        if self.stack_usage and (report := folder / "out.su").exists():  # outlined code has no line, only a module
            files[self.stack_usage] = _SCRATCH_MODULE.sub(lambda _: os.fsencode(source), report.read_bytes())
        if self.dwo:
            files[self.dwo] = dwo.read_bytes() if (dwo := folder / "out.dwo").exists() else b""
            if not files[self.dwo]:
                raise PassoptError("-gsplit-dwarf needs clang's own assembler")
        return files

    def of_compiler(
        self, compiler: Compiler, flags: Sequence[str], source: str, language: str, directory: Path | None = None
    ) -> tuple[bytes, dict[str, bytes]]:
        """Return the compiler's own object and side files, without writing them. Raises PassoptError."""
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            folder, named = Path(scratch), f"./{source}" if source.startswith(("-", "@")) else source
            more = (*self.front_end_flags, *self.back_end_flags(folder), *["-save-temps=obj"] * bool(self.temporaries))
            job = ("-c", "-x", language, named, "-o", str(output := folder / "out.o"))
            if run_program([*compiler.command, *flags, *more, *compiler.last_flags, *job], directory).returncode:
                raise PassoptError(f"{compiler.name} fails with {self.flags[0]}")
            saved = {path: (folder / os.path.basename(path)).read_bytes() for path in self.temporaries}
            return output.read_bytes(), saved | self.collected(folder, source)
