"""The machines that the corpus is compiled for, and the headers that each one uses."""

from dataclasses import dataclass
from pathlib import Path

from passopt.compiler.toolchain import zig_folder
from passopt.corpus.fetch import debian_path
from passopt.errors import InputError

_NEWLIB = Path("/usr/include/newlib")
_WASI_LIBC = Path("/usr/include/wasm32-wasi")

WASM = "wasm32"


@dataclass(frozen=True)
class Target:
    triple: str
    processor_flags: tuple[str, ...] = ()

    @property
    def bare_metal(self) -> bool:
        return "linux" not in self.triple


TARGETS = {
    "x86-64": Target("x86_64-pc-linux-gnu"),
    "aarch64": Target("aarch64-none-elf"),
    "thumb2": Target("thumbv7em-none-eabi", ("-mcpu=cortex-m4", "-mthumb")),
    "riscv32": Target("riscv32-unknown-elf", ("-march=rv32imac",)),
    WASM: Target("wasm32-unknown-wasip1"),
}
# Benchmarks and differential tests cover TARGETS. The corpus has one more.
CORPUS_TARGETS = TARGETS | {"cortex-m0": Target("thumbv6m-none-eabi", ("-mcpu=cortex-m0plus", "-mthumb"))}


def target_flags(target: str, cxx: bool) -> tuple[str, ...]:
    """Return clang's flags for `target`. Linux has the system's headers, and others libc++'s and a C library's."""
    if not (machine := CORPUS_TARGETS.get(target)):
        raise InputError(f"unknown target {target!r}: choose from {', '.join(CORPUS_TARGETS)}")
    flags = (f"--target={machine.triple}", *machine.processor_flags)
    if not machine.bare_metal:
        return flags
    # libc++ wraps C's headers, so it comes first. Clang's own come before newlib's, as they do in a sysroot.
    library = libcxx_flags(bare_metal=True, wasi=target == WASM) if cxx else ()
    headers = debian_path(_WASI_LIBC, "wasi-libc") if target == WASM else debian_path(_NEWLIB, "libnewlib-dev")
    return (*flags, "-nostdlibinc", *library, "-idirafter", str(headers))


def libcxx_flags(bare_metal: bool, wasi: bool = False) -> tuple[str, ...]:
    """Use the ziglang wheel's libc++. It has no `__config_site`, so its settings are given as macros."""
    hosted = int(not bare_metal)
    settings = {
        "ABI_VERSION": 1,
        "ABI_NAMESPACE": "__1",
        "HARDENING_MODE": "_LIBCPP_HARDENING_MODE_NONE",
        "ASSERTION_SEMANTIC_DEFAULT": "_LIBCPP_ASSERTION_SEMANTIC_IGNORE",
        "PSTL_BACKEND_SERIAL": 1,
        "LIBC_NEWLIB": int(bare_metal and not wasi),
        **({"HAS_MUSL_LIBC": 1} if wasi else {}),
        "HAS_THREADS": hosted,
        "HAS_MONOTONIC_CLOCK": hosted,
        "HAS_TERMINAL": hosted,
        "HAS_FILESYSTEM": 1,
        "HAS_LOCALIZATION": 1,
        "HAS_UNICODE": 1,
        "HAS_WIDE_CHARACTERS": 1,
    }
    return (
        "-nostdinc++",
        "-D_GNU_SOURCE",  # newlib hides the locale functions that libc++ calls without it
        *(f"-D_LIBCPP_{name}={value}" for name, value in settings.items()),
        *("-isystem", str(zig_folder() / "lib/libcxx/include")),
        *("-isystem", str(zig_folder() / "lib/libcxxabi/include")),
    )
