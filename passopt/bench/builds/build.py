"""One program, compiled, linked and run in one way."""

import hashlib
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from passopt.bench.builds.platforms import MODES
from passopt.bench.builds.programs import SOURCES, Program
from passopt.bench.builds.trees import Tree
from passopt.bench.usage import Usage
from passopt.errors import ToolchainError
from passopt.objects.object_file import read_object

GCC = "gcc"
IMAGE = "image.elf"

_FLAGS = "-DNDEBUG -ffunction-sections -fdata-sections -fomit-frame-pointer -I. -w"
_RUN_SECONDS = 120


@dataclass(frozen=True)
class Image:
    """A linked program or library, and how its run went."""

    bytes: int
    printed: str | None  # a digest of its output, or None if it failed
    code_bytes: int | None = None  # of its executable sections; an older journal lacks them


@dataclass(frozen=True)
class Build:
    """The commands for a program in one of clang's MODES or with GCC. All that can be equal between them is."""

    program: Program
    mode: str
    tree: Tree

    @property
    def _gcc(self) -> str:
        return self.program.platform.gcc_prefix + ("g++" if self.program.is_cxx else "gcc")

    @property
    def _clang(self) -> str:
        clang = Path(self.tree.cc)
        return str(clang.with_name(clang.name.replace("clang", "clang++")) if self.program.is_cxx else clang)

    @property
    def _flags(self) -> list[str]:
        return f"{_FLAGS} {self.program.platform.flags} {self.program.flags}".split()

    @property
    def _compiler(self) -> list[str]:
        if self.mode == GCC:
            return [self._gcc, "-Os", "-flto", *self._flags]
        own = f"{MODES[self.mode]} {self.program.platform.clang_flags}".split()
        return [*self.tree.launcher, self._clang, *own, *self._flags]

    @cached_property
    def sources(self) -> list[str]:
        program, folder = self.program, self.tree.folder
        found = (path.relative_to(folder) for pattern in program.files.split() for path in folder.glob(pattern))
        theirs = sorted(str(path) for path in found if not (SOURCES / path).exists())
        drivers = [] if program.exports else program.drivers.split()
        return [*program.platform.start_up.split(), *drivers, *theirs]

    @cached_property
    def _libraries(self) -> list[str]:
        """The C library and libgcc that gcc would choose for this processor, which clang gets too."""
        if not (folder := self.program.platform.library_folder):
            return []
        variant, libgcc = (
            self.tree.require(self._gcc, *self._flags, question).strip()
            for question in ("-print-multi-directory", "-print-libgcc-file-name")
        )
        files = [str(folder / variant / name) for name in self.program.platform.libraries.split()]
        return ["-Wl,--start-group", *files, libgcc, "-Wl,--end-group"]

    def compile_command(self, source: str) -> list[str]:
        return [*self._compiler, "-c", source, "-o", f"{source}.o"]

    def link_command(self) -> list[str]:
        platform = self.program.platform
        linker = [] if self.mode == GCC else ["-fuse-ld=lld", *platform.lld_flags.split()]
        inputs = [*(f"{source}.o" for source in self.sources), *self._libraries, *platform.link_flags.split()]
        return [*self._compiler, *linker, "-Wl,--gc-sections,--build-id=none", *inputs, "-o", IMAGE]

    def copy_sources(self) -> None:
        """Fill the tree. Every path in a command is then the same in all trees, so none changes the image."""
        platform = self.program.platform
        missing = [tool for tool in (self._gcc, *platform.emulator.split()[:1]) if not shutil.which(tool)]
        if missing or (platform.library_folder and not platform.library_folder.exists()):
            raise ToolchainError(f"{self.program.name} needs more packages: apt install {platform.packages}")
        for folder in (self.program.root(), SOURCES):
            shutil.copytree(folder, self.tree.folder, dirs_exist_ok=True)
        if names := "".join(f"{pattern}; " for pattern in self.program.exports.split()):
            (self.tree.folder / "exports.map").write_text(f'{{ global: extern "C++" {{ {names}}}; local: *; }};\n')

    def compile(self, *sources: str) -> float:
        """Compile these sources, or else all, and return the CPU seconds that it took."""
        return sum(self.tree.usage(*self.compile_command(source)).cpu_seconds for source in sources or self.sources)

    def link(self) -> Usage:
        return self.tree.usage(*self.link_command())

    def edit(self) -> str:
        """Make the program's edit, and return the source that must be compiled again."""
        edit = self.program.edit
        text = (self.tree.folder / edit.file).read_bytes()
        if text.count(edit.old.encode()) != 1:
            raise ToolchainError(f"{edit.file} of {self.program.name} is not the version that the benchmark edits")
        (self.tree.folder / edit.file).write_bytes(text.replace(edit.old.encode(), edit.new.encode()))
        return edit.includer or edit.file

    def run_command(self) -> list[str]:
        """Return the command that runs the image. A library's driver is built once for all the trees beside this."""
        if not self.program.exports:
            return [*self.program.platform.emulator.split(), f"./{IMAGE}"]
        driver = f"../{self.program.name}-driver"
        if not (self.tree.folder / driver).exists():
            self.tree.require(self._clang, *self._flags, *self.program.drivers.split(), f"./{IMAGE}", "-o", driver)
        return [driver]

    def content(self) -> bytes:
        return (self.tree.folder / IMAGE).read_bytes()

    def image(self) -> Image:
        """Measure and run what was last linked."""
        linked = read_object(self.content())
        code_bytes = sum(each.size for each in linked.contents.sections if each.loaded and each.is_code)
        try:
            printed = subprocess.check_output(
                self.run_command(),
                cwd=self.tree.folder,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.STDOUT,  # where qemu puts picolibc's output
                timeout=_RUN_SECONDS,
            )
        except subprocess.SubprocessError:
            return Image(linked.size, None, code_bytes)
        return Image(linked.size, hashlib.sha256(printed).hexdigest()[:16], code_bytes)
