"""Calls that go to the compiler untouched: counting them, and saying so where the user has asked for size."""

import os

from passopt.compiler.command import CommandLine, last_of, words_of
from passopt.compiler.flags import level_of
from passopt.errors import InputError, tell, warn
from passopt.launcher.calls import (
    COMPILER_FAILED,
    Declined,
    Exempt,
    check_files,
    image_for,
    is_lld,
    lld_output,
    object_for,
    settings_files,
)
from passopt.launcher.counts import count
from passopt.launcher.journal import note

_SIZE_LEVELS = ("-Os", "-Oz")
_MOST_INPUTS_ASKED = 8


def fail_strictly(output: str, message: str) -> int:
    """Remove `output`, which the build would take for done, print `message`, and return the exit code."""
    if os.path.isfile(output):
        try:
            os.unlink(output)
        except OSError:  # its folder is locked
            os.truncate(output, 0)
            os.utime(output, (0, 0))
    tell(f"strict mode: {message}")
    return 1


def _may_be_strict(source: str) -> bool:
    """Return whether strict mode could be on. Reading the settings would triple the cost of a passed-through call."""
    if chosen := os.environ.get("PASSOPT_STRICT", "").strip():
        return chosen != "0"
    for path in settings_files(source):
        if os.access(path, os.R_OK):
            with open(path, "rb") as file:
                if b"strict" in file.read().replace(b"\0", b""):  # UTF-16 is refused when it is read
                    return True
    return False


def _defines_functions(path: str) -> bool:
    from passopt.objects.object_file import read_object

    try:
        with open(path, "rb") as file:
            return bool(read_object(file.read()).functions)
    except (InputError, OSError):
        return True


class Passed:
    """A command that passopt has declined. Making one counts it, and warns if it is a link for size."""

    def __init__(self, words: list[str], reason: Declined, image: str = "") -> None:
        """`image` is the output of the call that `words` are a step of."""
        self._reason, self._line, self._outputs = reason, CommandLine(words[:1]), list[tuple[str, str]]()
        self._image = image
        self._failures: list[tuple[str, str]] = []  # the outputs that strict mode does not allow, with their sources
        count(("passed", str(reason), 0, 0))
        try:
            self._read(words)
        except (InputError, Declined, OSError):  # it builds nothing, or only the compiler can tell what
            return
        for output, source in self._outputs:
            note(image or output, source, str(reason))
        if not isinstance(reason, Exempt):
            self._judge()

    def _read(self, words: list[str]) -> None:
        self._line = line = CommandLine(words)
        if is_lld(words[0]):
            self._outputs = [(lld_output(words[1:]) or "a.out", "")]
        elif line.mode == "compile":
            self._outputs = [(line.output or object_for(each.path), each.path) for each in line.inputs]
        elif line.mode == "link" and line.inputs:
            self._outputs = [(image_for(line), "")]
        for output, _ in self._outputs:
            check_files(output, [each.path for each in line.inputs])

    def _has_bitcode_for_size(self) -> bool:
        """Return whether a link takes bitcode for size. If it names no level, the first few objects are asked."""
        from passopt.launcher.links.inputs import is_bitcode, names_bitcode

        line, level = self._line, level_of(words_of(self._line.options))
        if not (names_bitcode(line.arguments) or last_of(line.options, "-ffat-lto-objects").name):
            return False
        if is_lld(line.compiler[0]):  # its -O is the linker's own
            return True
        if level or not (files := [each.path for each in line.inputs if is_bitcode(each.path)]):
            return level in (None, *_SIZE_LEVELS)
        import subprocess

        printing = (*line.compiler, "-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o", "-", "-x", "ir")
        texts = (subprocess.run([*printing, path], capture_output=True).stdout for path in files[:_MOST_INPUTS_ASKED])
        return any(b" optsize" in text or not text for text in texts)

    def _judge(self) -> None:
        line = self._line
        for_size = level_of(words_of(line.options)) in _SIZE_LEVELS
        sources = [each.path for each in line.inputs if for_size and each.language and each.path != os.devnull]
        if line.mode == "compile":
            work = [(output, source) for output, source in self._outputs if source in sources]
        else:
            work = [(output, source) for output, _ in self._outputs for source in sources]
            work += self._outputs if self._outputs and self._has_bitcode_for_size() else []
        if any(_may_be_strict(source) for _, source in work):
            from passopt.driver.settings import load_settings

            settings = [load_settings(source) for _, source in work]
            self._failures = [
                pair
                for pair, each in zip(work, settings, strict=True)
                if each.config.strict and not each.source_excluded
            ]
        if work and line.mode == "link" and not self._failures and str(self._reason) != COMPILER_FAILED:
            warn(f"{work[0][0]} is left as it is: {self._reason}")

    @property
    def may_fail(self) -> bool:
        """Whether the command must be run by `run`, so that its output can be taken away again."""
        return bool(self._failures)

    def run(self, words: list[str]) -> int:
        """Run `words` as typed and return the exit status. The compiler's own failure comes before strict mode's."""
        from passopt.launcher.baseline import run_as_typed

        if status := run_as_typed(words):
            return status
        for output, source in dict(self._failures).items():
            if (
                self._line.mode == "link"
                or last_of(self._line.options, "-flto", "-flto=").name
                or _defines_functions(output)
            ):
                name = source if self._line.mode == "compile" else output
                status = fail_strictly(self._image or output, f"cannot work on {name}: {self._reason}")
        return status
