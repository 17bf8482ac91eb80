"""Seeing which files a process is about to change, anywhere, with a seccomp filter. It needs no privilege."""

import ctypes
import fcntl
import os
import platform
import re
import select
import struct
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from passopt.errors import ToolchainError
from passopt.storage import attempting


class _Operand(NamedTuple):
    """The positions of the arguments that name one file: a descriptor, a path, or a path from a descriptor."""

    descriptor: int | None
    path: int | None
    replaces: bool = False  # nothing of the old content is kept
    flags: int | None = None  # those of open


_PATH, _AT, _DESCRIPTOR = _Operand(None, 0), _Operand(0, 1), _Operand(0, None)
# The system calls that change a file: their operands, their numbers on x86-64, and their numbers on AArch64.
_CALLS = (
    ((_Operand(None, 0, flags=1),), (2,), ()),  # open
    ((_Operand(0, 1, flags=2),), (257,), (56,)),  # openat
    ((_Operand(None, 0, True),), (85, 87), ()),  # creat, unlink
    ((_Operand(0, 1, True),), (263,), (35,)),  # unlinkat
    ((_PATH, _Operand(None, 1, True)), (82, 86), ()),  # rename, link
    ((_AT, _Operand(2, 3, True)), (264, 316, 265), (38, 276, 37)),  # renameat, renameat2, linkat
    ((_Operand(None, 1),), (88,), ()),  # symlink
    ((_Operand(1, 2),), (266,), (36,)),  # symlinkat
    # openat2, truncate, mkdir, rmdir, mknod, and the forms of chmod, chown, utime, setxattr and removexattr
    ((_PATH,), (76, 83, 84, 133, 90, 92, 94, 132, 235, 188, 189, 197, 198), (45, 5, 6, 14, 15)),
    ((_AT,), (437, 258, 259, 268, 452, 260, 261, 280, 463, 466), (437, 34, 33, 53, 452, 54, 88, 463, 466)),
    ((_DESCRIPTOR,), (91, 93, 190, 199), (52, 55, 7, 16)),
)


class _Machine(NamedTuple):
    architecture: int  # AUDIT_ARCH_*
    seccomp: int  # the number of that call
    calls: dict[int, tuple[_Operand, ...]]


_MACHINES = {
    "x86_64": _Machine(0xC000003E, 317, {number: operands for operands, numbers, _ in _CALLS for number in numbers}),
    "aarch64": _Machine(0xC00000B7, 277, {number: operands for operands, _, numbers in _CALLS for number in numbers}),
}
# From linux/seccomp.h, filter.h, prctl.h and fcntl.h.
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_ALLOW, _NOTIFY = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x7FC00000)
_NO_NEW_PRIVILEGES, _SET_FILTER, _NEW_LISTENER, _CONTINUE, _AT_FDCWD = 38, 1, 8, 1, -100
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_REQUEST, _RESPONSE = struct.Struct("QI4xiI8x6Q"), struct.Struct("Q12xI")
_PATH_MAX = 4096
_ACTION = "watch which files the workload changes"

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_ITS_OWN = re.compile(r"^/(proc/(thread-)?self|dev(?=/fd/))(?=/)")
_STREAMS = {"/dev/stdin": "/dev/fd/0", "/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}

Notice = Callable[[Path, bool], None]


def _filter(machine: _Machine) -> bytes:
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, machine.architecture), _NOTIFY, (_LOAD, 0, 0, _NUMBER)]
    for number, (first, *_) in machine.calls.items():
        verdict = [_NOTIFY]
        if first.flags is not None:
            verdict = [(_LOAD, 0, 0, _ARGUMENTS + 8 * first.flags), (_IF_ANY_BIT, 0, 1, _WRITING), _NOTIFY, _ALLOW]
        program += [(_IF_EQUAL, 0, len(verdict), number), *verdict]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in (*program, _ALLOW))


def _install(machine: _Machine) -> int:
    """Filter the calling thread, and whatever it starts. Return the descriptor on which their calls wait."""
    libc, code = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(_filter(machine))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    listener: int = libc.syscall(*map(ctypes.c_long, (machine.seccomp, _SET_FILTER, _NEW_LISTENER)), program)
    if listener < 0:
        raise OSError(ctypes.get_errno(), f"seccomp: {os.strerror(ctypes.get_errno())}")
    return listener


def _paths(pid: int, operand: _Operand, arguments: list[int]) -> set[Path]:
    """Return the entry that the operand names and, if that is a link, the file that it leads to."""
    name = ""
    if operand.path is not None and (address := arguments[operand.path]):
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory, suppress(OSError, OverflowError):  # a bad pointer
            name = os.fsdecode(os.pread(memory.fileno(), _PATH_MAX, address).partition(b"\0")[0])
    descriptor = _AT_FDCWD if operand.descriptor is None else ctypes.c_int(arguments[operand.descriptor]).value
    start = Path(f"/proc/{pid}", "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}")
    path = start / _ITS_OWN.sub(f"/proc/{pid}", _STREAMS.get(name, name))
    found = (Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path)))
    return {path for path in found if not (path.is_relative_to("/proc") or path.is_relative_to("/sys"))}


def _answer(listener: int, starter: int, machine: _Machine, notice: Notice) -> None:
    with suppress(FileNotFoundError, ProcessLookupError, InterruptedError):  # the caller has gone, or will ask again
        request, pid, number, architecture, *arguments = _REQUEST.unpack(
            fcntl.ioctl(listener, _RECEIVE, bytes(_REQUEST.size))
        )
        if architecture != machine.architecture:
            raise OSError(0, "it starts a program for another architecture")
        for operand in machine.calls[number] if pid != starter else ():  # any thread may collect our garbage
            truncates = operand.flags is not None and bool(arguments[operand.flags] & os.O_TRUNC)
            for path in _paths(pid, operand, arguments):
                notice(path, operand.replaces or truncates)
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(request, _CONTINUE))


def _listen(listener: int, stop: int, starter: int, machine: _Machine, notice: Notice) -> None:
    with open(listener, "rb"):  # once it is closed, every watched call fails, so nothing changes unseen
        waiting = select.poll()
        for descriptor in (listener, stop):
            waiting.register(descriptor, select.POLLIN)
        while waiting.poll() == [(listener, select.POLLIN)]:
            _answer(listener, starter, machine, notice)


@contextmanager
def watching(notice: Notice) -> Iterator[Executor]:
    """Give a thread to start processes from. Before one of them changes a file, `notice` is called.

    It gets the file's resolved path, and whether the call would replace the file whole.
    """
    if not (machine := _MACHINES.get(platform.machine())):
        raise ToolchainError(f"workloads run on x86-64 and AArch64, not on {platform.machine()}")
    with ThreadPoolExecutor(1) as starter, ThreadPoolExecutor(1) as watcher, open(os.eventfd(0), "rb") as stop:
        thread = starter.submit(threading.get_native_id).result()
        with attempting(_ACTION, ToolchainError):
            listener = starter.submit(_install, machine).result()
        listening = watcher.submit(_listen, listener, stop.fileno(), thread, machine, notice)
        try:
            yield starter
        finally:
            os.eventfd_write(stop.fileno(), 1)
            with attempting(_ACTION, ToolchainError):
                listening.result()
