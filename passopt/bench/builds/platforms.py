"""Where the benchmark's programs run, and the flags that they are built with."""

from dataclasses import dataclass, replace
from pathlib import Path

MODES = {"none": "-Oz", "full": "-Oz -flto", "thin": "-Oz -flto=thin"}  # of LTO, with clang's flags for each

_SEMIHOSTING = "-nodefaults -display none -semihosting -kernel"
_PICOLIBC = "/usr/lib/picolibc/riscv64-unknown-elf"


@dataclass(frozen=True)
class Platform:
    """A processor and its C library. Flags and names are separated by spaces."""

    name: str
    flags: str = ""  # for both compilers, in compiles and links
    link_flags: str = ""
    clang_flags: str = ""
    lld_flags: str = ""
    gcc_prefix: str = ""
    start_up: str = ""  # sources of ours
    library_folder: Path | None = None  # above the C library's variants for each processor
    libraries: str = ""  # in that folder
    emulator: str = ""
    packages: str = ""  # of Debian


def _cortex_m(name: str, triple: str, flags: str, board: str) -> Platform:
    return Platform(
        name=name,
        flags=f"{flags} -mthumb -fshort-enums -isystem /usr/include/newlib/nano -isystem /usr/include/newlib",
        link_flags="-nostdlib -T cortex_m.ld",
        clang_flags=f"--target={triple}",
        gcc_prefix="arm-none-eabi-",
        start_up="cortex_m.c",
        library_folder=Path("/usr/lib/arm-none-eabi/newlib"),
        libraries="libm.a libc_nano.a librdimon_nano.a",
        emulator=f"qemu-system-arm -M {board} {_SEMIHOSTING}",
        packages="gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm",
    )


CORTEX_M0 = _cortex_m(
    "Cortex-M0+", "thumbv6m-none-eabi", "-mcpu=cortex-m0plus", "microbit -global nrf51-soc.sram-size=0x200000"
)
CORTEX_M4 = _cortex_m(
    "Cortex-M4", "thumbv7em-none-eabihf", "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16", "mps2-an386"
)
RISCV32 = Platform(
    name="RISC-V 32",
    flags=f"-march=rv32imac -mabi=ilp32 -msave-restore -ftls-model=local-exec -isystem {_PICOLIBC}/include",
    link_flags="-nostdlib -T riscv.ld -Wl,--defsym=vfprintf=__i_vfprintf",  # as newlib-nano, it prints no floats
    clang_flags="--target=riscv32-unknown-elf",
    lld_flags="-Wl,--relax-gp",  # GNU ld's default
    gcc_prefix="riscv64-unknown-elf-",
    library_folder=Path(_PICOLIBC, "lib"),
    libraries="crt0-semihost.o libc.a libsemihost.a",
    emulator=f"qemu-system-riscv32 -M virt -bios none {_SEMIHOSTING}",
    packages="gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf qemu-system-misc",
)
HOSTED = Platform("Linux program", flags="-fPIE", link_flags="-pie -Wl,--hash-style=gnu -lm", packages="g++")
HOSTED_CXX = replace(HOSTED, name="Linux C++ program", flags="-fPIE -std=c++14")
SHARED = Platform(
    name="Linux library",
    flags="-fPIC -fno-semantic-interposition -fvisibility-inlines-hidden -std=c++14",
    link_flags="-shared -Wl,--hash-style=gnu,--version-script=exports.map",
    packages="g++",
)
