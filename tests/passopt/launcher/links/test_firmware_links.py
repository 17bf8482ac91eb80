import re

import pytest

# For each processor: its flags, its emulator, start-up code that exits with main's result, and a function's return.
TARGETS = {
    "arm": (
        "--target=thumbv7m-none-eabi -mcpu=cortex-m3",
        "qemu-arm",
        ".thumb_func\n_start: bl main\nmovs r7, #1\nsvc 0",
        "adds r0, #1; bx lr",
    ),
    "riscv": (
        "--target=riscv32-none-elf -march=rv32imac",
        "qemu-riscv32",
        "_start: call main\nli a7, 93\necall",
        "addi a0, a0, 1; ret",
    ),
    "aarch64": (
        "--target=aarch64-none-elf",
        "qemu-aarch64",
        "_start: bl main\nmov x8, 93\nsvc 0",
        "add w0, w0, 1; ret",
    ),
}
MAIN = """
unsigned mix(unsigned, unsigned), library(unsigned), wrapped(unsigned), __real_wrapped(unsigned), by_hand(unsigned);
extern char board_number[];
volatile unsigned seed = 3;
__asm__(".pushsection .text.by_hand, \\"ax\\"; .globl by_hand; .type by_hand, %function;"
        "by_hand: " RETURN "; .popsection");
__attribute__((weak)) unsigned handler(unsigned x) { return 0; }
unsigned __wrap_wrapped(unsigned x) { return __real_wrapped(x) + 5; }
__attribute__((naked)) static unsigned bare(unsigned x) { __asm__(RETURN); }
__attribute__((section(".ramfunc"), noinline)) static unsigned in_ram(unsigned x) { return x * seed; }
__attribute__((section(".vectors"), used)) unsigned (*const volatile vectors[])(unsigned) = {handler, bare, in_ram};
#ifndef __aarch64__
__attribute__((interrupt, used, retain)) void timer(void) { seed++; }
#endif
int main(void) {
    unsigned x = by_hand(wrapped(library(seed))) + (unsigned long)board_number;
    for (int k = 0; k < 3; k++) x = vectors[k](x);
    return mix(x, seed) % 251;
}
"""
SCRIPT = """
INCLUDE memory.ld
SECTIONS {
    .text : { *start.o(.text) KEEP(*(.vectors)) *libboard.a:*(.text*) *(.text*) *(.rodata* .srodata*) } >FLASH
    .ramfunc : { *(.ramfunc) } >RAM
    .data ALIGN(4K) : { *(.data* .sdata* .bss* .sbss*) } >RAM
    /DISCARD/ : { *(.ARM.exidx* .eh_frame) }
}
"""


class Board:
    """A project that is built for one of TARGETS."""

    def __init__(self, project, target="arm", kind="-flto", plain=False):
        flags, self.emulator, start, returning = TARGETS[target]
        self.project, self.clang = project, ("clang-22", *flags.split(), "-Oz", kind)
        project.write("start.S", f".globl _start\n{start}\n")
        simple = "unsigned mix(unsigned, unsigned); volatile int seed = 3; int main(void) { return mix(seed, seed); }"
        project.write("main.c", simple if plain else f'#define RETURN "{returning}"{MAIN}')
        project.write(
            "board.c", "unsigned library(unsigned x) { return x + 7; } unsigned handler(int x) { return ~x; }"
        )
        project.write("wrapped.c", "unsigned wrapped(unsigned x) { return x * 3; }")
        project.write("board.ld", SCRIPT)
        self.flash("64K")
        project.run(*self.clang, "-w", "-c", "start.S", "main.c", "mix.c", "wrapped.c")
        project.run(*self.clang, "-fno-lto", "-c", "board.c")
        project.run("llvm-ar-22", "rc", "libboard.a", "board.o")
        project.run("llvm-ar-22", "rcT", "libmix.a", "mix.o", "wrapped.o")
        project.write("options", "--gc-sections --icf=safe --wrap=wrapped --defsym=board_number=9 -T board.ld")
        self.inputs = ("main.o", "start.o", "-L.", "-lmix", "-lboard")
        self.link = (*self.clang, "-nostdlib", "-fuse-ld=lld", "-Wl,@options", *self.inputs)

    def flash(self, length, more=""):
        regions = f"FLASH : ORIGIN = 0x10000, LENGTH = {length}  RAM : ORIGIN = 0x80000, LENGTH = 8K"
        self.project.write("memory.ld", f"MEMORY {{ {regions} }} {more}")

    def result(self, image):
        done = self.project.run(self.emulator, image, check=False)
        assert done.returncode >= 0 and not done.stderr, done.stderr
        return done.returncode

    def text_bytes(self, image):
        return int(re.search(r"\.text +(\d+)", self.project.run("llvm-size-22", "-A", image).stdout)[1])


@pytest.mark.parametrize(("target", "kind"), [("arm", "-flto"), ("riscv", "-flto=thin"), ("aarch64", "-flto")])
def test_firmware_links_smaller_and_does_the_same(project, target, kind):
    board = Board(project, target, kind)
    project.run(*board.link, "-o", "plain")
    project.cc(*board.link, "-o", "image")
    assert project.size("image") < project.size("plain"), project.stats()
    assert board.result("image") == board.result("plain")


def test_lld_called_directly_gains_and_its_reports_describe_the_image(project):
    board = Board(project, plain=True)
    reports = ("-Map=image.map", "--cref", "--print-memory-usage", "--trace", "--why-extract=why")
    words = ("ld.lld-22", "@options", *board.inputs, *reports, "-o", "image")
    theirs, why, before = project.run(*words).stdout, project.read("why"), board.text_bytes("image")
    ours, after = project.cc(*words).stdout, board.text_bytes("image")
    assert after < before and ours == theirs.replace(f" {before} B", f" {after} B").replace(*percentages(theirs, ours))
    listing = project.read("image.map").decode()
    assert re.search(rf" {after:x} +\d+ \.text\n", listing) and "image.lto.o:(.text.main)" in listing
    assert "Cross Reference Table" in listing and "passopt" not in listing and project.read("why") == why


def percentages(*reports):
    return [re.search(r"FLASH.* (\S+%)", report)[1] for report in reports]


def test_an_image_that_fits_only_with_passopts_code_links(project):
    board = Board(project, plain=True)
    project.run(*board.link, "-o", "plain")
    room = board.text_bytes("plain") - 1
    chosen = f"DEFINED(size) ? size : {room} /* FLASH : ORIGIN = 0, LENGTH = 1K */"
    for length, more in ((chosen, ""), ("64K", f'ASSERT(SIZEOF(.text) <= {room}, "too large")')):
        board.flash(length, more)
        assert project.run(*board.link, "-o", "image", check=False).returncode
        done = project.cc(*board.link, "-Wl,--fatal-warnings", "-o", "image")
        assert (done.stdout, done.stderr) == ("", "") and board.result("image") == board.result("plain")
    board.flash(16)
    theirs = project.run(*board.link, "-o", "never", check=False)
    ours = project.cc(*board.link, "-o", "never", check=False)
    assert (ours.returncode, ours.stderr) == (theirs.returncode, theirs.stderr) and not (project / "never").exists()
    assert re.match("the image does not fit", *project.stats()["passed_through"])


def test_a_script_that_places_a_thin_module_by_its_name_is_obeyed(project):
    board = Board(project, kind="-flto=thin", plain=True)
    project.write("board.ld", SCRIPT.replace("SECTIONS {", "SECTIONS { .fast : { *main.o(.text*) } >RAM"))
    project.run(*board.link, "-o", "plain")
    project.cc(*board.link, "-o", "image")
    assert project.read("image") == project.read("plain")
    assert re.search("the script may name its objects", *project.stats()["fallbacks"])


def test_a_link_without_the_machine_outliner_gets_none(new_project):
    project = new_project()
    steps = "".join(
        f"void step{n}(void) {{ port = 1; port = 20; port = 300; port = 4; port = {n}; }}" for n in range(4)
    )
    project.write("steps.c", f"volatile int port; {steps}")
    clang = ("clang-22", "--target=thumbv7em-none-eabi", "-Oz", "-flto")
    project.run(*clang, "-c", "mix.c", "steps.c")
    kept = ("-Wl,-e,mix", *(f"-Wl,-u,step{n}" for n in range(4)))
    words = (*clang, "-nostdlib", "-fuse-ld=lld", "mix.o", "steps.o", *kept)
    project.run(*words)
    assert b"OUTLINED" in project.read("a.out")
    project.cc(*words, "-mno-outline")
    assert project.stats()["smaller"] == 1 and b"OUTLINED" not in project.read("a.out")
