"""Parts of lever programs whose functions look alike, and must not be joined by merging, outlining or a link."""

from collections.abc import Callable
from dataclasses import dataclass

from passopt.difftest.generator.writer import NOINLINE, ProgramWriter

_APART = "words, others"


@dataclass(frozen=True)
class Assumption:
    """Code on `p`, `q`, `a` and `b` in two spellings. The lax one gets inputs that are undefined in the strict one."""

    strict: str
    lax: str
    tame: str = _APART  # `p` and `q` for the strict one
    wild: str = _APART
    strict_pointers: str = "void *p, void *q"
    exact: bool = True  # every right build of the strict one gives the same result


def _no_overflow(writer: ProgramWriter) -> Assumption:
    divisor, factor = writer.rng.choice((3, 5, 7)), writer.rng.randint(2, 9)
    offset = writer.rng.randint(1 << 29, 1 << 30)
    operator, operand, use = writer.rng.choice(
        (*[("*", divisor * factor, f"t / {divisor}")] * 4, ("*", factor, "t < 0"), ("+", offset, f"t > {offset + 9}"))
    )
    template = f"int s = (int)a, t = {{}}; b += (u32)({use});"
    return Assumption(template.format(f"s {operator} {operand}"), template.format(f"(int)(a {operator} {operand}u)"))


def _fast_math(writer: ProgramWriter) -> Assumption:
    writer.floats = True
    large, pick = f"{writer.rng.randint(1, 9)}e{writer.rng.randint(12, 20)}f", writer.rng.choice
    fragile = pick((f"x += {large}; x += -{large};", "x = x * y; x = x / y;", f"x = x * {large} * 1e25f * 1e-25f;"))
    more = (f"{to} = {to} {pick('+-*')} {by} * {pick((0.3, 1.7, 0.01))}f;" for to, by in ("yx", "xy") * pick((1, 3)))
    code = f"float x = (float)(a & 1023) + 0.1f, y = (float)(b & 255) + 0.7f; {fragile} {' '.join(more)}"
    code += " *(float *)q = x + y;"
    pragma = pick(("float_control(precise, off)", "float_control(precise, off)", "clang fp reassociate(on)"))
    return Assumption(f'{{ _Pragma("{pragma}") {code} }}', code, "words, &real", "words, &real", exact=False)


def _stores_and_loads(writer: ProgramWriter, source_type: str) -> str:
    slots = writer.rng.sample(range(7), writer.rng.randint(2, 5))
    accesses = [f"to[{at}] = {writer.term('ab')}; {'ab'[at % 2]} += (u32)from[{at}];" for at in slots]
    for at in writer.rng.sample(slots, 2):  # with the assumption, an earlier store is dead or an earlier load serves
        accesses.append(f"to[{at}] = {writer.term('ab')};" + f" a ^= (u32)from[{at}];" * writer.chance(0.15))
    return f"word *to = (word *)p; {source_type} *from = ({source_type} *)q; {' '.join(accesses)}"


def _type_tags(writer: ProgramWriter) -> Assumption:
    code = _stores_and_loads(writer, "other_word")
    return Assumption(code, code.replace("other_word", "word"), wild="words, words")


def _restrict(writer: ProgramWriter) -> Assumption:
    code = _stores_and_loads(writer, "word")
    return Assumption(code, code, "words, words + 8", "words, words", "void *__restrict p, void *__restrict q")


def _alignment(writer: ProgramWriter) -> Assumption:
    kind, size = writer.rng.choice((("u64", 8), ("u32 __attribute__((vector_size(16)))", 16)))
    template = f"typedef {kind} __attribute__((may_alias, aligned({{}}))) wide; *(wide *)p ^= *(wide *)q;"
    template += f" a += (u32)(word)q & {size - 1};"
    return Assumption(template.format(size), template.format(1), wild="(u8 *)words + 1, (u8 *)others + 3")


def _range(writer: ProgramWriter) -> Assumption:
    if writer.chance(0.5):
        template = "u32 t = *({} *)p; a += t > 1 ? b : t;"
        return Assumption(template.format("_Bool"), template.format("u8"), tame="&truth, others")
    code = f"b += a >> {writer.rng.randint(12, 30)};"
    return Assumption(f"__builtin_assume(a < 4096); {code}", code)


def _not_null(writer: ProgramWriter) -> Assumption:
    code = f"a += p ? *(u8 *)p : {writer.number()}u;"
    return Assumption(code, code, wild="0, others", strict_pointers="void *p __attribute__((nonnull)), void *q")


def _exact_division(writer: ProgramWriter) -> Assumption:
    strict, lax = "(word *)q - (word *)p", "((long)q - (long)p) / (long)sizeof(word)"
    template = f"a += (u32)({{}}) * (u32)sizeof(word) * {writer.rng.randint(1, 3)};"
    return Assumption(template.format(strict), template.format(lax), "words, words + 5", "words, (u8 *)words + 21")


ASSUMPTIONS: dict[str, Callable[[ProgramWriter], Assumption]] = {
    "no overflow": _no_overflow,
    "fast math": _fast_math,
    "type tags": _type_tags,
    "restrict": _restrict,
    "alignment": _alignment,
    "range": _range,
    "not null": _not_null,
    "exact division": _exact_division,
}


def near_duplicates(assumption_of: Callable[[ProgramWriter], Assumption], writer: ProgramWriter) -> None:
    """Add functions of which one lacks an assumption. They are otherwise equal, or equal but for their ends."""
    assumption, whole, hidden = assumption_of(writer), writer.chance(0.25), writer.chance(0.15)
    names = writer.names("twin", *((2, 3) if whole else (4, 5)))
    lax = writer.rng.choice((*names, *names[1:]))  # passes tend to keep the first of a group
    shared, ending = writer.steps(*((2, 6) if whole else (10, 18))), writer.own_ending()
    for name in names:
        strict = name != lax
        code, pointers = (
            (assumption.strict, assumption.strict_pointers) if strict else (assumption.lax, "void *p, void *q")
        )
        parameters = f"{pointers}, u32 a, u32 b"
        # Code is cheapest to outline where it leaves one value.
        body = f"u32 kept = b; {code}\n    {shared} a += b; b = kept;\n    {ending if whole else writer.own_ending()}"
        if hidden:
            writer.add(f"{NOINLINE} static u32 {name}_body({parameters}) {{\n    {body}\n}}")
            body = f"return {name}_body(p, q, a, b) + 1;"
        writer.export(name, body, parameters=parameters)
        firsts = (3, 2077) if strict else (0x7FFFFFF0, 0x80000005, *(writer.rng.getrandbits(32) for _ in range(3)))
        calls = (
            f"note({name}({assumption.tame if strict else assumption.wild}, {first}u, {writer.number()}u));"
            + " note_float(real);" * (assumption.exact or not strict)
            for first in firsts
        )
        memory = "real = 0; fill(words, sizeof words, 1); fill(others, sizeof others, 2);"
        writer.check(name, f"{memory} {' '.join(calls)} note_bytes(words, sizeof words); real = 0;")


def self_reference(writer: ProgramWriter) -> None:
    """Add functions that are equal but for naming themselves, or each other."""
    names, slot, hidden = writer.names("state", 2, 3), writer.name("slot"), writer.chance(0.3)
    writer.declarations.append(f"extern entry *{slot};")
    writer.driver.append(f"entry *{slot};")
    uses = ("{slot} = {me};", "if ({slot} == {me}) a += 9; {slot} = 0;", "if (a & 1) {slot} = {me}; else {slot} = 0;")
    use, turn = writer.rng.choice(uses), int(writer.chance(0.2))
    before, after = f"{writer.work()} note(a);", writer.own_ending()
    if hidden:
        writer.add(f"static entry {', '.join(f'{name}_body' for name in names)};")
    for at, name in enumerate(names):
        me = names[(at + turn) % len(names)] + "_body" * hidden
        body = f"{before} {use.format(slot=slot, me=me)} {after}"
        if hidden:
            writer.add(f"static u32 {name}_body(u32 a, u32 b) {{\n    {body}\n}}")
            writer.export(name, f"{slot} = {name}_body; return a;")
        else:
            writer.export(name, body)
    addresses = (f"({name}(0, 0), {slot})" if hidden else name for name in names)
    known = " ".join(f"all[{at}] = {address};" for at, address in enumerate(addresses))
    which = f"for (u32 j = 0; j < {len(names)}; j++) note({slot} == all[j]);"
    for at, name in enumerate(names):
        one_round = f"{slot} = all[i % {len(names)}]; note(all[{at}](i, i * 77)); {which}"
        writer.check(name, f"entry *all[3]; {known} for (u32 i = 0; i < 12; i++) {{ {one_round} }}")


def overridden_duplicates(writer: ProgramWriter) -> None:
    """Add equal functions, of which the driver overrides one: as a weak symbol, or as a shared library's."""
    weak, names = writer.lto or writer.chance(0.35), writer.names("hook", 2, 3)
    overridden, body = writer.rng.choice(names), f"{writer.work()} {writer.own_ending()}"
    writer.interposed |= not weak
    for name in names:
        is_weak = weak and (name == overridden or writer.chance(0.5))
        writer.export(name, body, prefix="__attribute__((weak))" * is_weak)
        writer.call(name)
    writer.driver.append(f"u32 {overridden}(u32 a, u32 b) {{ return a - b + {writer.number()}u; }}")
    if weak:  # clang may inline a library's own function, but never a weak one
        writer.export(user := writer.name("user"), f"a = {overridden}(a, b); {writer.own_ending()}")
        writer.call(user)


def shared_code(writer: ProgramWriter) -> None:
    """Add functions with code in common and a table each. The driver needs only some, and a link drops the rest."""
    names, helper = writer.names("task", 2, 4), writer.name("mix")
    writer.add(f"static u32 {helper}(u32 a, u32 b) {{ {writer.steps(3, 9)} return a ^ b; }}")
    common = " ".join(f"note({writer.term('ab')});" for _ in range(writer.rng.randint(0, 6)))
    for name in names:
        size = writer.rng.choice((4, 16, 200))
        writer.add(f"static const u8 {name}_table[{size}] = {{{writer.rng.randrange(256)}, 1, {len(names)}}};")
        mixed = f"a = {helper}({writer.term('ab')}, b);" * writer.chance(0.8)
        writer.export(name, f"{mixed} note_bytes({name}_table, {size}); {common} {writer.own_ending()}")
    for name in writer.rng.sample(names, writer.rng.randint(1, len(names))):
        writer.call(name)


def classes(writer: ProgramWriter) -> None:
    """Add C++: equal classes, inline functions and templates that files share, and an alias."""
    writer.cxx = True
    base, inline, counter = writer.name("Base"), writer.name("blend"), writer.name("counted")
    kinds, second, method = writer.names("Kind", 2, 2), writer.second_file(), writer.steps(2, 5)
    shared = [
        f"struct {base} {{ u32 held; virtual u32 step(u32 a) {{ return a; }} }};",
        f"inline u32 {inline}(u32 a, u32 b) {{ {writer.work()} return a + b; }}",
        f"template <int N> u32 {counter}(u32 a) {{ static u32 b; {writer.steps(2, 4)} return a + ++b; }}",
    ]
    for kind in kinds:
        step = f"u32 b = held; {method if writer.chance(0.7) else writer.steps(2, 5)} return held = a ^ b;"
        shared.append(f"struct {kind} : {base} {{ {kind}(u32); u32 step(u32 a) override {{ {step} }} }};")
    for file in {0, second}:
        writer.add('extern "C++" {\n' + "\n".join(shared) + "\n}", file)
    start = writer.term("a")
    for at, (kind, file) in enumerate(zip(kinds, (0, second), strict=True)):
        writer.add(f'extern "C++" {{ {kind}::{kind}(u32 a) {{ held = {start}; }} }}', writer.rng.choice((0, second)))
        objects = f"{kind} one(a); {writer.rng.choice(kinds)} two(b); {base} *some = &one; if (a & 1) some = &two;"
        uses = (
            f"a = {inline}(some->step(b), a); b += {counter}<{at}>(a); a ^= {counter}<{writer.rng.randint(0, 1)}>(b);"
        )
        writer.export(name := writer.name("use"), f"{objects} {uses} b = {inline}(b, a); {writer.own_ending()}", file)
        writer.call(name)
    writer.declarations.append(f"entry {name}_alias;")
    writer.add(f'u32 {name}_alias(u32, u32) __attribute__((alias("{name}")));', second)
    writer.call(f"{name}_alias")
