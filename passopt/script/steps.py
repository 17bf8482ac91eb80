"""A recipe as commands of the script. They do with `opt` what the libllvm engine's `transform` does in memory."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace

from passopt.compiler.toolchain import taken_by
from passopt.engines.interface import Transform
from passopt.errors import InputError
from passopt.objects.object_file import ObjectFile
from passopt.plans.builder import Builder
from passopt.plans.lever import Recipe
from passopt.plans.plan import Plan

# A field that is not named here would be lost without a word.
_KNOWN = {
    *"functions default pipeline inlining sites attributes keep frozen backend options function_options".split(),
    *"analyses profile uncounted not_outlined".split(),
    *"prepare early after_early shared late flags codegen skips slice_options".split(),
}
_MARKS = {"always": "alwaysinline", "never": "noinline"}
_KEEPS_USE_ORDER = 22  # the first LLVM whose C API can write it to bitcode
_WIDTH = 116


@dataclass(frozen=True)
class Steps:
    """The way from a unit's IR to the object of a plan."""

    stock_first: bool  # they start from the compiler's own optimised IR
    commands: tuple[str, ...]  # that change the IR
    bitcode: bytes  # the IR after them
    flags: tuple[str, ...]  # for the compiler, after the user's
    options: tuple[str, ...]  # of the code generator, as -mllvm takes them
    built: ObjectFile


def command(*words: str) -> str:
    """Return a command of the shell, in which every word is text. A long one goes on over several lines."""
    lines = [""]
    for word in map(shlex.quote, words):
        if lines[-1] and len(lines[-1]) + len(word) > _WIDTH:
            lines.append("")
        lines[-1] += f" {word}"
    return " \\\n   ".join(lines).lstrip()


def _escaped(text: str) -> str:
    """Return text as LLVM prints it between quotation marks."""
    return re.sub(
        rb"[^ !#-\[\]-~]", lambda odd: b"\\\\" if odd[0] == b"\\" else b"\\%02X" % ord(odd[0]), text.encode()
    ).decode()


def _edit(action: str, value: str, names: Iterable[str]) -> Iterator[str]:
    if spelt := [f"@{_escaped(name)}" for name in names]:
        yield command("edit", action, value, *spelt)


def _job(builder: Builder, job: Transform, before: bytes) -> Iterator[str]:
    """Yield the commands of one job, for the module `before` it."""
    if job.profile:
        raise InputError("a script cannot hold the branch counts of this plan: replay it with `passopt infer --plan`")

    def run(passes: str, *options: str) -> str:
        known = taken_by(builder.unit.compiler, (*(job.backend or ()), *job.options, *options))
        return command("run", *known, f"-passes={passes}")

    yield from _edit("set", '"nooutline"', sorted(job.not_outlined))
    for key, value in sorted({pair for attributes in job.attributes.values() for pair in attributes.items()}):
        having = (name for name, attributes in job.attributes.items() if attributes.get(key) == value)
        yield from _edit("set", f'"{_escaped(key)}"="{_escaped(value)}"', having)
    groups = defaultdict(list)
    for function in builder.pool.survey(before) if job.default or job.functions else ():
        if (name := function.name) not in job.frozen and (passes := job.functions.get(name, job.default)):
            groups[passes, job.function_options.get(name, ())].append(name)
    for (passes, options), names in groups.items():
        yield from _edit("only", "-", names)
        yield run(f"{job.analyses},function({passes}{builder.pool.info.last_passes})".lstrip(","), *options)
    if pipeline := builder.pool.spell(job.pipeline):
        for caller, callees in job.sites.items():
            yield from _edit("inline", f"@{_escaped(caller)}", callees)
        for decision, mark in _MARKS.items():
            decided = (name for name, way in job.inlining.items() if way == decision and name not in job.frozen)
            yield from _edit("mark", mark, decided)
        for mark in ("optnone", "noinline"):
            yield from _edit("mark", mark, sorted(job.frozen))
        yield from ["keep_symbols"] * bool(builder.kept)
        yield run(pipeline)
    if builder.unit.compiler.major < _KEEPS_USE_ORDER:
        yield "save -preserve-bc-uselistorder=false; load"


def steps_of(builder: Builder, plan: Plan) -> Steps:
    """Return the steps of a plan that does not keep the baseline. Raises InputError if no script can take them."""
    unknown = {*Transform.__struct_fields__, *(each.name for each in fields(Recipe))} - _KNOWN
    assert not unknown, f"a script cannot express {sorted(unknown)}"
    recipe = builder.recipe(plan)
    unit = replace(builder.unit, flags=builder.unit.flags + recipe.flags)
    bitcode = unit.bitcode if recipe.prepare else unit.optimised_bitcode
    commands = [f"keep_symbols() {{\n    {each}\n}}" for each in _edit("keep", "-", sorted(builder.kept))]
    for job in (
        *recipe.prepare,
        *[recipe.early] * bool(recipe.early.pipeline),
        *recipe.after_early,
        *recipe.shared,
        recipe.late,
    ):
        commands += _job(builder, job, bitcode)
        bitcode = builder.transform(bitcode, job)
    built, options = unit.emit_with_options(bitcode, recipe.codegen, recipe.skips)
    return Steps(not recipe.prepare, tuple(commands), bitcode, recipe.flags, options, built)
