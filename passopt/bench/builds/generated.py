"""Generated programs of any size, which show whether a link's cost grows faster than its code."""

from pathlib import Path

from passopt.bench.builds.platforms import HOSTED
from passopt.bench.builds.programs import Edit, Program
from passopt.bench.infer_costs import generated_source

_FUNCTIONS_PER_KILOBYTE = 5  # of code for x86-64
_FUNCTIONS_PER_FILE = 40


def generated_program(kilobytes: int, folder: Path) -> Program:
    """Write a C program with about this much code. It is made to be linked: a run calls none of it."""
    total, tops = kilobytes * _FUNCTIONS_PER_KILOBYTE, []
    folder.mkdir(parents=True)
    for first in range(0, total, _FUNCTIONS_PER_FILE):
        part, count = f"part{first}", min(_FUNCTIONS_PER_FILE, total - first)
        source = generated_source(count, seed=first).replace("static ", "")  # the link makes them local anyway
        (folder / f"{part}.c").write_text(source.replace("step", f"{part}_step"))
        tops.append(f"{part}_step{count - 1}")  # it reaches all the others
    lines = [
        "typedef unsigned Step(unsigned *, unsigned);",
        f"Step {', '.join(tops)}, *volatile steps[] = {{{', '.join(tops)}}};",
        "unsigned report(unsigned *data, unsigned at) { return steps[0](data, at); }",
        "int main(int count, char **words) { return count > 1 && report((unsigned *)words, count); }",
    ]
    (folder / "main.c").write_text("\n".join(lines) + "\n")
    head = "part0_step2(unsigned *data, unsigned count) { unsigned sum ="
    return Program(
        name=f"{kilobytes} KB",
        split="",
        platform=HOSTED,
        root=lambda: folder,
        files="*.c",
        drivers="",
        edit=Edit("part0.c", head, f"{head} 77 +"),
        flags="-fno-asynchronous-unwind-tables",  # so that nearly all of the image is code
    )
