"""Response files, read by clang's rules, which are not a shell's."""

import codecs
import os
import re
from collections.abc import Sequence

from passopt.errors import InputError, LimitError

MAX_RESPONSE_FILES = 64  # for one command; they may name each other
MAX_RESPONSE_BYTES = 16 << 20

# A backslash escapes any character, inside either kind of quotes too. The end of the file closes a quote.
_PIECE = re.compile(r""""((?>(?:\\.|[^"])*))"?|'((?>(?:\\.|[^'])*))'?|((?>(?:\\.|[^ \t\r\n"'])+))""", re.DOTALL)
_WORD = re.compile(f"(?>(?:{_PIECE.pattern})+)", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


def _words_in(path: str) -> list[str]:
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
        _PIECE.sub(lambda piece: _ESCAPE.sub(r"\1", "".join(piece.groups(""))), w[0]) for w in _WORD.finditer(text)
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
