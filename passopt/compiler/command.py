"""The one parser of compiler commands. It says what each word is, and leaves what to do about it to its callers.

A launcher loads this for every call of a build, so it imports next to nothing: neither `typing` nor `dataclasses`.
"""

import codecs
import os
import re
from collections.abc import Iterable, Sequence

from passopt.errors import InputError, LimitError

MAX_RESPONSE_FILES = 64  # for one command; they may name each other
MAX_RESPONSE_BYTES = 16 << 20

LANGUAGES = {
    ".c": "c",
    **dict.fromkeys((".cc", ".cp", ".cpp", ".cxx", ".c++", ".C", ".CC", ".CPP", ".CXX", ".C++"), "c++"),
    ".i": "cpp-output",
    ".ii": "c++-cpp-output",
    **dict.fromkeys((".ll", ".bc"), "ir"),
}

# The word after one of these is its value, even where it looks like an option or a source.
_WITH_VALUE = frozenset(
    """-o -x -D -U -I -L -l -B -F -T -e -u -z -G -MF -MT -MQ -MJ -include -include-pch -imacros -isystem -iquote
    -idirafter -isysroot -iprefix -iwithprefix -iwithprefixbefore -iwithsysroot -isystem-after -cxx-isystem
    -ivfsoverlay -Xclang -Xlinker -Xassembler -Xpreprocessor -mllvm -target -arch -meabi -mthread-model -rpath
    -resource-dir --sysroot --config --param --serialize-diagnostics -serialize-diagnostics
    -gen-cdb-fragment-path -dumpdir""".split()
)
_JOINED = ("-o", "-x", "-D", "-U", "-I", "-MF", "-MT", "-MQ", "-MJ")  # the value may also follow in the same word
_NO_OBJECT = frozenset({"-E", "-S", "-M", "-MM", "-fsyntax-only", "-emit-llvm", "--analyze", "--precompile", "-###"})
_QUERIES = ("--version", "--help", "-print-", "--print-", "-dumpversion", "-dumpmachine")

# In a response file a backslash escapes any character, inside quotes too, and the end of the file closes a quote.
_PIECE = r"""(?s:"((?>(?:\\.|[^"])*))"?|'((?>(?:\\.|[^'])*))'?|((?>(?:\\.|[^ \t\r\n"'])+)))"""


class Argument:
    """One option with its value, or one input file.

    `-DA=1` and `-D A=1` both have the name `-D` and the value `A=1`. `-mcpu=x` has the name `-mcpu=`.
    An input has an empty name, and its path is the value. `words` are as they were typed.
    """

    __slots__ = ("name", "value", "words")

    def __init__(self, name: str, value: str, *words: str) -> None:
        self.name, self.value, self.words = name, value, words

    @property
    def stops_short_of_object(self) -> bool:
        """Whether this option makes the compiler write something other than an object or a program."""
        return self.name in _NO_OBJECT or self.name.startswith(_QUERIES)


class Input:
    """An input file, with the `-x` value that holds for it and its language, which is None unless in LANGUAGES."""

    __slots__ = ("language", "named", "path")

    def __init__(self, path: str, named: str, program: str) -> None:
        self.path, self.named, self.language = path, named, language_for(path, named, program)


class CommandLine:
    """A whole compiler command, with its response files read in. Raises InputError if one cannot be read."""

    def __init__(self, words: Sequence[str], directory: str | os.PathLike[str] = "") -> None:
        self.compiler = _compiler_in(list(words))  # such as ["clang"] or ["zig", "cc"]
        self.arguments = arguments_in(with_response_files(words[len(self.compiler) :], directory))
        self.options: list[Argument] = []  # all but the inputs, `--`, -c, -o and -x
        self.inputs: list[Input] = []
        self.output = ""  # empty unless the command names one
        self.mode = "link"  # or "compile" under -c, or "other" where it writes neither objects nor a program
        named = "none"
        for each in self.arguments:
            if not each.name:
                self.inputs.append(Input(each.value, named, self.compiler[0]))
            elif each.name == "-o":
                self.output = each.value
            elif each.name == "-x":
                named = each.value
            elif each.name == "-c":
                self.mode = "compile"
            elif each.name != "--":
                self.options.append(each)
        if any(each.stops_short_of_object for each in self.options):
            self.mode = "other"


def _compiler_in(words: list[str]) -> list[str]:
    for length, subcommand in ((2, words[1:2]), (4, words[3:4] if words[1:3] == ["-m", "ziglang"] else [])):
        if subcommand in (["cc"], ["c++"], ["clang"]):
            return words[:length]
    return words[:1]


def arguments_in(words: Iterable[str]) -> list[Argument]:
    """Return the options and inputs that `words` hold, in order. It reads no response file."""
    found, rest = [], iter(words)
    for word in rest:
        if word in _WITH_VALUE:
            found.append(Argument(word, value := next(rest, ""), word, value))
        elif word == "--":
            found += [Argument(word, "", word), *(Argument("", path, path) for path in rest)]
        elif word == "-" or not word.startswith("-"):
            found.append(Argument("", word, word))
        elif word.startswith(_JOINED) and not word.startswith("-obj"):
            length = 3 if word[1] == "M" else 2
            found.append(Argument(word[:length], word[length:], word))
        else:
            name, equals, value = word.partition("=")
            found.append(Argument(name + equals, value, word))
    return found


def words_of(arguments: Iterable[Argument]) -> tuple[str, ...]:
    """Return `arguments` as they were typed."""
    return tuple(word for each in arguments for word in each.words)


def last_of(arguments: Sequence[Argument], *names: str) -> Argument:
    """Return the last option that has one of `names`, which is the one that counts, or else an empty argument."""
    return next((each for each in reversed(arguments) if each.name in names), Argument("", ""))


def language_for(path: str, named: str = "none", program: str = "") -> str | None:
    """Return the language that `program` takes `path` for under `-x named`, or None if it is not in LANGUAGES."""
    if named != "none":
        return named if named in LANGUAGES.values() else None
    language = LANGUAGES.get(os.path.splitext(path)[1])
    # clang++ takes a .c file for C++. zig c++ does not.
    return "c++" if language == "c" and "++" in os.path.basename(program) else language


def _words_in(path: str) -> list[str]:
    """Return the words of a response file by clang's rules, which are not a shell's."""
    if os.path.exists(path) and not os.path.isfile(path):  # what is read from a pipe is lost to the compiler
        raise InputError(f"cannot read the response file {path}: it is not a regular file")
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_RESPONSE_BYTES + 1)
        if len(content) > MAX_RESPONSE_BYTES:
            raise LimitError(f"the response file {path} is larger than the limit of {MAX_RESPONSE_BYTES >> 20} MiB")
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            content = content.decode("utf-16").encode()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the response file {path}: {getattr(error, 'strerror', error)}") from error
    if b"\0" in content:
        raise InputError(f"the response file {path} has a null character")
    text = os.fsdecode(content.removeprefix(codecs.BOM_UTF8))
    words = (
        re.sub(_PIECE, lambda piece: re.sub(r"(?s)\\(.)", r"\1", "".join(piece.groups(""))), word[0])
        for word in re.finditer(f"(?>{_PIECE}+)", text)
    )
    return [word for word in words if word]


def with_response_files(words: Sequence[str], directory: str | os.PathLike[str] = "") -> list[str]:
    """Return `words` with each `@file` replaced by its words. All names are relative to `directory`."""
    expanded, pending, files = [], list(reversed(words)), 0
    while pending:
        word = pending.pop()
        if not word.startswith("@"):
            expanded.append(word)
        elif (files := files + 1) > MAX_RESPONSE_FILES:
            raise LimitError(f"the command reads more than {MAX_RESPONSE_FILES} response files")
        elif "--rsp-quoting=windows" in words:
            raise InputError("passopt cannot read a response file with --rsp-quoting=windows")
        else:
            pending += reversed(_words_in(os.path.join(directory, word[1:])))
    return expanded
