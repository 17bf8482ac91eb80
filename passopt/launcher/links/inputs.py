"""The bitcode files that a link reads, alone or in archives. A link that is passed through loads only this."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from passopt.compiler.command import Argument

_BITCODE = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")
_ARCHIVE, _THIN_ARCHIVE = b"!<arch>\n", b"!<thin>\n"
_MODULE_BLOCK, _IDENTIFICATION_BLOCK = 8, 13  # of bitcode. Each module has one of each
_HEADER_BYTES = 60
_INDEXES = (b"/", b"/SYM64/")
_IN_ARCHIVE = re.compile(r"(.*)\(.* at (\d+)\)", re.DOTALL)  # as lld names a member


class Member:
    """A file in an archive. `offset` is that of its header, and its bytes lie in `path` from `start` on."""

    def __init__(self, name: str, offset: int, path: str, start: int, size: int) -> None:
        self.name, self.offset, self.path, self.start, self.size = name, offset, path, start, size

    def read(self, most: int | None = None) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self.start)
            return file.read(most or self.size)


def members(archive: str) -> Iterator[Member]:
    """Yield the files of an archive, thin or not. Any other file has none."""
    with open(archive, "rb") as file:
        if (magic := file.read(len(_ARCHIVE))) not in (_ARCHIVE, _THIN_ARCHIVE):
            return
        long_names, offset = b"", len(magic)
        while file.seek(offset) and len(header := file.read(_HEADER_BYTES)) == _HEADER_BYTES:
            name, start, size = header[:16].rstrip(), offset + _HEADER_BYTES, int(header[48:58])
            stored = size
            if name == b"//":
                long_names = file.read(size)
            elif name.startswith(b"#1/"):  # BSD puts the name in front of the bytes
                name = file.read(int(name[3:]))
                yield Member(os.fsdecode(name.rstrip(b"\0")), offset, archive, start + len(name), size - len(name))
            elif name not in _INDEXES:
                name = long_names[int(name[1:]) :].partition(b"\n")[0] if name.startswith(b"/") else name
                text = os.fsdecode(name.removesuffix(b"/"))
                if magic == _ARCHIVE:
                    yield Member(text, offset, archive, start, size)
                else:
                    yield Member(text, offset, os.path.join(os.path.dirname(archive), text), 0, size)
                    stored = 0
            offset = start + stored + stored % 2


def is_bitcode(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(4) in _BITCODE


def holds_bitcode(path: str) -> bool:
    """Return whether a file is bitcode, or an archive with some."""
    try:
        if not os.path.isfile(path):  # what is read from a pipe is lost to the linker
            return False
        with open(path, "rb") as file:
            return file.read(4) in _BITCODE or any(each.read(4) in _BITCODE for each in members(path))
    except (OSError, ValueError):
        return False


def names_bitcode(arguments: Sequence[Argument]) -> bool:
    """Return whether a link names bitcode, by its path or as a library in a folder that the link names too."""
    words = [part for each in arguments if each.name != "-o" for part in "".join(each.words).split(",")]
    folders = [word[2:] for word in words if word.startswith("-L")]
    libraries = [word[3:] if word[2:3] == ":" else f"lib{word[2:]}.a" for word in words if word.startswith("-l")]
    paths = [each.value for each in arguments if each.name in ("", "-Xlinker")]
    paths += [*words, *(os.path.join(folder, library) for library in libraries for folder in folders)]
    return any(map(holds_bitcode, dict.fromkeys(paths)))


def member_name(archive: str, member: Member) -> str:
    """Return what lld calls a member of an archive."""
    return f"{archive}({os.path.basename(member.name)} at {member.offset})"


def file_of(name: str) -> str:
    """Return the file that holds the input which lld calls `name`."""
    found = _IN_ARCHIVE.fullmatch(name)
    return found[1] if found and not os.path.isfile(name) else name


def read_inputs(names: Sequence[str]) -> dict[str, bytes]:
    """Return the bytes of the inputs that lld calls `names`, such as `main.o` and `libmix.a(mix.o at 68)`."""
    archives = {file_of(name) for name in names} - set(names)
    places = {(archive, each.offset): each for archive in archives for each in members(archive)}
    contents = {}
    for name in names:
        if (found := _IN_ARCHIVE.fullmatch(name)) and found[1] in archives:
            contents[name] = places[found[1], int(found[2])].read()
        else:
            with open(name, "rb") as file:
                contents[name] = file.read()
    return contents


def first_module(bitcode: bytes) -> bytes:
    """Return `bitcode` less the second module that -fwhole-program-vtables splits off, which holds only tables."""
    kept, start, modules = [bitcode[:4]], 4, 0
    while bitcode.startswith(_BITCODE[0]) and start + 8 < len(bitcode):
        kind = int.from_bytes(bitcode[start : start + 2], "little") >> 2 & 127
        end = start + 8 + 4 * int.from_bytes(bitcode[start + 4 : start + 8], "little")
        modules += kind == _IDENTIFICATION_BLOCK
        if modules < 2 or kind not in (_IDENTIFICATION_BLOCK, _MODULE_BLOCK):
            kept.append(bitcode[start:end])
        start = end
    return b"".join(kept) if modules > 1 else bitcode


def copy_input(path: str, copy: str) -> None:
    """Make `copy` stand for `path` in a link. A thin archive names its files by relative paths, so it is filled in."""
    with open(path, "rb") as file:
        if file.read(len(_THIN_ARCHIVE)) != _THIN_ARCHIVE:
            return os.symlink(os.path.abspath(path), copy)
    write_archive(copy, ((each.name, each.read()) for each in members(path)))


def write_archive(path: str | os.PathLike[str], files: Iterable[tuple[str, bytes]]) -> None:
    """Write an archive of files with these names and contents. It has no index, which lld does without."""
    with open(path, "wb") as archive:
        archive.write(_ARCHIVE)
        for file, content in files:
            name = os.fsencode(os.path.basename(file))
            size = len(name) + len(content)
            archive.write(b"#1/%-13d%-12d%-6d%-6d%-8d%-10d`\n" % (len(name), 0, 0, 0, 644, size))
            archive.write(name + content + b"\n" * (size % 2))
