"""A call that compiles and links at once, taken apart into a command for each source and one for the link."""

import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from passopt.compiler.command import Argument, CommandLine, last_of, words_of
from passopt.compiler.expansion import jobs_in
from passopt.launcher.baseline import Jobs, comparable, dependency_file_in, listing_for
from passopt.launcher.calls import INSEPARABLE, Call, Declined, is_source

_QUIET = "-Qunused-arguments"  # each step is given the flags of all


def _dependency_flags(job: Sequence[str], options: Sequence[Argument], output: str) -> list[str]:
    """Return flags that keep the names in a dependency file, which the driver takes from the program's."""
    if not (path := dependency_file_in([job])):
        return []
    targets = [value for word, value in pairwise(job) if word == "-MT"]
    return ["-MF", path, *(() if last_of(options, "-MT", "-MQ").name else ("-MT", targets[0] if targets else output))]


def _value(jobs: Jobs, option: str) -> str:
    return "".join([value for job in jobs for word, value in pairwise(job) if word == option][-1:])


def _by_source(jobs: Jobs) -> Iterator[Jobs]:
    """Yield the jobs of each source. The last of them writes an input of the link."""
    start = 0
    if len(jobs) > 1 and _value(jobs[-1:], "-o") == _value(jobs[-2:-1], "-o"):  # it only rewrites the link's output
        jobs = jobs[:-1]
    for end, job in enumerate(jobs[:-1], 1):
        if _value([job], "-o") in jobs[-1]:
            yield jobs[start:end]
            start = end


def steps_of(call: Call, scratch: Path) -> tuple[list[list[str]], list[str]]:
    """Return the commands that compile, and the one that links. Raises Declined unless they do what the call does."""
    line, listing = CommandLine(call.words), listing_for(call, call.words)
    jobs, compiles = jobs_in(listing), list[list[str]]()
    if not jobs or b"warning: " in listing:
        raise Declined(INSEPARABLE)
    inputs, linking, objects = iter(line.inputs), [*line.compiler, _QUIET], list[str]()
    groups, stand_ins, true_names = _by_source(jobs), dict[str, str](), dict[str, str]()
    # clang refuses WebAssembly's -mexec-model in a command that does not link.
    options = words_of([each for each in line.options if each.name != "-mexec-model="])
    for argument in line.arguments:
        source = None if argument.name else next(inputs)
        if source and is_source(source):
            # Linker scripts match it as they would the driver's own file, which has six random digits.
            (folder := scratch / str(len(compiles))).mkdir()
            objects.append(str(folder / f"{Path(source.path).stem}-000000.o"))
            if not (own := next(groups, None)):
                raise Declined(INSEPARABLE)
            naming = _dependency_flags(own[0], line.options, call.output)
            if _value(own, "-split-dwarf-output") and (prefix := _value(own, "-dumpdir")):
                naming += ["-dumpdir", prefix]
            if any(word.startswith("-save-temps=") for word in own[0]):  # the object is one of them
                objects[-1] = _value(own, "-o")
            elif report := _value(own, "-stack-usage-file"):  # the step names it after its object
                (link := Path(objects[-1]).with_suffix(".su")).symlink_to(os.path.abspath(report))
                true_names[str(link)] = report
            (stand_in := folder / os.path.basename(objects[-1])).touch()  # the driver lists no link of missing files
            stand_ins[objects[-1]] = str(stand_in)
            files = ("-c", "-x", source.named, source.path, "-o", objects[-1])
            compiles.append([*line.compiler, *options, *naming, _QUIET, *files])
            linking.append(objects[-1])
        elif argument.name != "-x":
            linking += argument.words
    listings = (listing_for(call, words) for words in (*compiles, [stand_ins.get(word, word) for word in linking]))
    apart = [[true_names.get(word, word) for word in job] for listing in listings for job in jobs_in(listing)]

    def alike(found: Sequence[Sequence[str]]) -> list[str]:
        words = comparable([[os.path.basename(word) if word.endswith(".o") else word for word in job] for job in found])
        return [word for word in words if word != "-dumpdir"]

    if alike(apart) != alike(jobs):
        raise Declined(INSEPARABLE)
    return compiles, linking
