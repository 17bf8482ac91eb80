"""One call of rustc as cargo makes it: what it builds, and whether passopt can work on that."""

import os
import re
from itertools import pairwise
from pathlib import Path

_LONG = {"-C": "--codegen"}
_LEVELS = {"s": "-Os", "z": "-Oz"}
_PROGRAMS = {"bin", "test"}
_PLAIN_OUTPUTS = {"dep-info", "metadata", "link"}
# These instrument the code, choose passes, or leave the code or its description to another tool.
_UNSUPPORTED = re.compile(
    r"(instrument-coverage|profile-(generate|use)|passes|no-prepopulate-passes|linker-plugin-lto|split-debuginfo)"
    r"(=(?!(no?|off|false)$).*)?"
)


def _with_argument_files(words: list[str]) -> list[str]:
    """Return `words` with each `@file` replaced by its lines, which is how cargo passes a very long command."""
    lines = (Path(word[1:]).read_text("utf-8").splitlines() if word[:1] == "@" else [word] for word in words)
    return [word for each in lines for word in each]


class RustcCall:
    """The words that cargo gives a wrapper: rustc, perhaps behind another wrapper, and then its arguments."""

    def __init__(self, words: list[str]) -> None:
        count = next((number for number, word in enumerate(words) if word.startswith(("-", "@"))), len(words))
        self.words, self.program, self.arguments = words, words[:count], _with_argument_files(words[count:])
        self.crate = self.value("--crate-name")
        # A test program is the one kind of crate that cargo gives no type.
        self.types = {each for value in self.values("--crate-type") or ["test"] for each in value.split(",")}
        self.outputs = {each for value in self.values("--emit") for each in value.split(",")}
        # rustc takes - and _ for the same in an option's name, and the last value counts.
        named = (each.partition("=") for each in self.values("-C"))
        self._options = [(name.replace("_", "-"), value) for name, _, value in named]
        self.options = dict(self._options)

    def values(self, option: str) -> list[str]:
        """Return the values of an option in all its spellings, in order."""
        names = (option, _LONG.get(option, option))
        joined = tuple(f"{name}=" if name[2:] else name for name in names)
        found = []
        for word, following in pairwise((*self.arguments, "")):
            if word in names:
                found.append(following)
            elif word == "-O" and option == "-C":
                found.append("opt-level=3")
            else:
                found += [word.removeprefix(start) for start in joined if word.startswith(start)][:1]
        return found

    def value(self, option: str) -> str:
        return "".join(self.values(option)[-1:])

    @property
    def llvm_options(self) -> list[str]:
        return [word for name, value in self._options if name == "llvm-args" for word in value.split()]

    @property
    def source(self) -> str:
        return os.path.abspath(next((word for word in self.arguments if word.endswith(".rs")), "Cargo.toml"))

    @property
    def level(self) -> str | None:
        """`-Os` or `-Oz` if the crate is built for size."""
        return _LEVELS.get(self.options.get("opt-level", ""))

    @property
    def dependency_file(self) -> Path | None:
        """Where it lists what the crate depends on. A call that has no such file is not cargo's build of a crate."""
        if not (self.crate and self.value("--out-dir") and "dep-info" in self.outputs) or self.values("--print"):
            return None
        return self._written("{}.d")

    @property
    def dependency_folders(self) -> list[Path]:
        """Where cargo has built the crates that it may use."""
        return [Path(each.partition("=")[2]) for each in self.values("-L") if each.startswith("dependency=")]

    @property
    def is_product(self) -> bool:
        """Whether the crate is something to ship or to test, and no library for other crates or tool of the build."""
        is_tool = self.crate.startswith("build_script_") and "CARGO_BIN_NAME" not in os.environ
        return bool(self.types & {*_PROGRAMS, "cdylib", "dylib", "staticlib"}) and not is_tool

    @property
    def is_library(self) -> bool:
        """Whether other crates can use it, whatever other types it has."""
        return not self.types.isdisjoint(("lib", "rlib"))

    @property
    def name(self) -> str:
        """What plans and messages call the program. Test programs share crates' names, so they go by their sources."""
        if "test" not in self.types:
            return self.crate
        source = Path(os.path.relpath(self.source, os.environ.get("CARGO_MANIFEST_DIR")))
        return "-".join((os.environ.get("CARGO_PKG_NAME", self.crate), *source.with_suffix("").parts))

    @property
    def output(self) -> Path:
        """The program or shared library that it links, on Linux or bare metal."""
        return self._written("{}" if self.types & _PROGRAMS else "lib{}.so")

    @property
    def archive(self) -> Path:
        """The library that it writes for other crates."""
        return self._written("lib{}.rlib")

    def _written(self, form: str) -> Path:
        return Path(self.value("--out-dir"), form.format(self.crate + self.options.get("extra-filename", "")))

    @property
    def is_for_lto(self) -> bool:
        """Whether its archive is to hold bitcode. cargo turns that off wherever no LTO follows."""
        return self.options.get("embed-bitcode") != "no"

    @property
    def has_line_tables(self) -> bool:
        none = ("0", "none", "line-directives-only")
        return "-g" in self.arguments or self.options.get("debuginfo", "0") not in none

    @property
    def reason_to_decline(self) -> str | None:
        """Why passopt cannot work on this product, if the command alone shows that."""
        if "dylib" in self.types or not self.types & {*_PROGRAMS, "cdylib"}:
            return "a staticlib or dylib is linked again later, so there is no image to judge"
        if other := self.outputs - _PLAIN_OUTPUTS:
            return f"--emit={min(other).partition('=')[0]} describes rustc's own code"
        for name, value in self.options.items():
            if _UNSUPPORTED.fullmatch(f"{name}={value}".rstrip("=")):
                return f"-C {name} needs rustc's own pipeline"
        return None

    def redirected(self, folder: Path) -> list[str]:
        """Return the command that builds the same in `folder`, with nothing from an earlier build."""
        out_dir = self.value("--out-dir")
        kept = (
            word
            for before, word in pairwise(("", *self.arguments))
            if word not in ("--out-dir", f"--out-dir={out_dir}") and before != "--out-dir"
        )
        fresh = [f"-Cincremental={folder / 'incremental'}"] * ("incremental" in self.options)
        return [*self.program, *kept, *fresh, f"--out-dir={folder}"]
