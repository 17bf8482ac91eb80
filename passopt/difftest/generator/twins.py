"""Parts whose functions look alike and must not be joined: by merging, by outlining, or by a link."""

from collections.abc import Callable
from dataclasses import dataclass

from passopt.difftest.generator.drafts import NOINLINE, Draft

_APART = "words, others"


@dataclass(frozen=True)
class Promise:
    """Two spellings of code on `p`, `q`, `a` and `b`. The lax one is given what would be undefined in the strict."""

    strict: str
    lax: str
    tame: str = _APART  # `p` and `q` for the strict one
    wild: str = _APART
    strict_pointers: str = "void *p, void *q"
    exact: bool = True  # every right build of the strict one gives the same result


def _no_overflow(draft: Draft) -> Promise:
    divisor, factor = draft.rng.choice((3, 5, 7)), draft.rng.randint(2, 9)
    offset = draft.rng.randint(1 << 29, 1 << 30)
    operator, operand, use = draft.rng.choice(
        (*[("*", divisor * factor, f"t / {divisor}")] * 4, ("*", factor, "t < 0"), ("+", offset, f"t > {offset + 9}"))
    )
    template = f"int s = (int)a, t = {{}}; b += (u32)({use});"
    return Promise(template.format(f"s {operator} {operand}"), template.format(f"(int)(a {operator} {operand}u)"))


def _fast_math(draft: Draft) -> Promise:
    draft.floats = True
    large, pick = f"{draft.rng.randint(1, 9)}e{draft.rng.randint(12, 20)}f", draft.rng.choice
    fragile = pick((f"x += {large}; x += -{large};", "x = x * y; x = x / y;", f"x = x * {large} * 1e25f * 1e-25f;"))
    more = (f"{to} = {to} {pick('+-*')} {by} * {pick((0.3, 1.7, 0.01))}f;" for to, by in ("yx", "xy") * pick((1, 3)))
    code = f"float x = (float)(a & 1023) + 0.1f, y = (float)(b & 255) + 0.7f; {fragile} {' '.join(more)}"
    code += " *(float *)q = x + y;"
    pragma = pick(("float_control(precise, off)", "float_control(precise, off)", "clang fp reassociate(on)"))
    return Promise(f'{{ _Pragma("{pragma}") {code} }}', code, "words, &real", "words, &real", exact=False)


def _stores_and_loads(draft: Draft, source_type: str) -> str:
    slots = draft.rng.sample(range(7), draft.rng.randint(2, 5))
    accesses = [f"to[{at}] = {draft.term('ab')}; {'ab'[at % 2]} += (u32)from[{at}];" for at in slots]
    for at in draft.rng.sample(slots, 2):  # with the promise, an earlier store is dead or an earlier load serves
        accesses.append(f"to[{at}] = {draft.term('ab')};" + f" a ^= (u32)from[{at}];" * draft.chance(0.15))
    return f"word *to = (word *)p; {source_type} *from = ({source_type} *)q; {' '.join(accesses)}"


def _type_tags(draft: Draft) -> Promise:
    code = _stores_and_loads(draft, "other_word")
    return Promise(code, code.replace("other_word", "word"), wild="words, words")


def _restrict(draft: Draft) -> Promise:
    code = _stores_and_loads(draft, "word")
    return Promise(code, code, "words, words + 8", "words, words", "void *__restrict p, void *__restrict q")


def _alignment(draft: Draft) -> Promise:
    kind, size = draft.rng.choice((("u64", 8), ("u32 __attribute__((vector_size(16)))", 16)))
    template = f"typedef {kind} __attribute__((may_alias, aligned({{}}))) wide; *(wide *)p ^= *(wide *)q;"
    template += f" a += (u32)(word)q & {size - 1};"
    return Promise(template.format(size), template.format(1), wild="(u8 *)words + 1, (u8 *)others + 3")


def _range(draft: Draft) -> Promise:
    if draft.chance(0.5):
        template = "u32 t = *({} *)p; a += t > 1 ? b : t;"
        return Promise(template.format("_Bool"), template.format("u8"), tame="&truth, others")
    code = f"b += a >> {draft.rng.randint(12, 30)};"
    return Promise(f"__builtin_assume(a < 4096); {code}", code)


def _not_null(draft: Draft) -> Promise:
    code = f"a += p ? *(u8 *)p : {draft.number()}u;"
    return Promise(code, code, wild="0, others", strict_pointers="void *p __attribute__((nonnull)), void *q")


def _exact_division(draft: Draft) -> Promise:
    strict, lax = "(word *)q - (word *)p", "((long)q - (long)p) / (long)sizeof(word)"
    template = f"a += (u32)({{}}) * (u32)sizeof(word) * {draft.rng.randint(1, 3)};"
    return Promise(template.format(strict), template.format(lax), "words, words + 5", "words, (u8 *)words + 21")


PROMISES: dict[str, Callable[[Draft], Promise]] = {
    "no overflow": _no_overflow,
    "fast math": _fast_math,
    "type tags": _type_tags,
    "restrict": _restrict,
    "alignment": _alignment,
    "range": _range,
    "not null": _not_null,
    "exact division": _exact_division,
}


def near_twins(promise_of: Callable[[Draft], Promise], draft: Draft) -> None:
    """Add functions of which one lacks a promise. They are otherwise equal, or equal but for their ends."""
    promise, whole, hidden = promise_of(draft), draft.chance(0.25), draft.chance(0.15)
    names = draft.names("twin", *((2, 3) if whole else (4, 5)))
    lax = draft.rng.choice((*names, *names[1:]))  # passes tend to keep the first of a group
    shared, ending = draft.steps(*((2, 6) if whole else (10, 18))), draft.own_ending()
    for name in names:
        strict = name != lax
        code, pointers = (promise.strict, promise.strict_pointers) if strict else (promise.lax, "void *p, void *q")
        parameters = f"{pointers}, u32 a, u32 b"
        # Code is cheapest to outline where it leaves one value.
        body = f"u32 kept = b; {code}\n    {shared} a += b; b = kept;\n    {ending if whole else draft.own_ending()}"
        if hidden:
            draft.add(f"{NOINLINE} static u32 {name}_body({parameters}) {{\n    {body}\n}}")
            body = f"return {name}_body(p, q, a, b) + 1;"
        draft.export(name, body, parameters=parameters)
        firsts = (3, 2077) if strict else (0x7FFFFFF0, 0x80000005, *(draft.rng.getrandbits(32) for _ in range(3)))
        calls = (
            f"note({name}({promise.tame if strict else promise.wild}, {first}u, {draft.number()}u));"
            + " note_float(real);" * (promise.exact or not strict)
            for first in firsts
        )
        memory = "real = 0; fill(words, sizeof words, 1); fill(others, sizeof others, 2);"
        draft.probe(name, f"{memory} {' '.join(calls)} note_bytes(words, sizeof words); real = 0;")


def self_reference(draft: Draft) -> None:
    """Add functions that are equal but for naming themselves, or each other."""
    names, slot, hidden = draft.names("state", 2, 3), draft.name("slot"), draft.chance(0.3)
    draft.declarations.append(f"extern entry *{slot};")
    draft.driver.append(f"entry *{slot};")
    uses = ("{slot} = {me};", "if ({slot} == {me}) a += 9; {slot} = 0;", "if (a & 1) {slot} = {me}; else {slot} = 0;")
    use, turn = draft.rng.choice(uses), int(draft.chance(0.2))
    before, after = f"{draft.work()} note(a);", draft.own_ending()
    if hidden:
        draft.add(f"static entry {', '.join(f'{name}_body' for name in names)};")
    for at, name in enumerate(names):
        me = names[(at + turn) % len(names)] + "_body" * hidden
        body = f"{before} {use.format(slot=slot, me=me)} {after}"
        if hidden:
            draft.add(f"static u32 {name}_body(u32 a, u32 b) {{\n    {body}\n}}")
            draft.export(name, f"{slot} = {name}_body; return a;")
        else:
            draft.export(name, body)
    addresses = (f"({name}(0, 0), {slot})" if hidden else name for name in names)
    known = " ".join(f"all[{at}] = {address};" for at, address in enumerate(addresses))
    which = f"for (u32 j = 0; j < {len(names)}; j++) note({slot} == all[j]);"
    for at, name in enumerate(names):
        one_round = f"{slot} = all[i % {len(names)}]; note(all[{at}](i, i * 77)); {which}"
        draft.probe(name, f"entry *all[3]; {known} for (u32 i = 0; i < 12; i++) {{ {one_round} }}")


def overridden_twins(draft: Draft) -> None:
    """Add equal functions, of which the driver overrides one: as a weak symbol, or as a shared library's."""
    weak, names = draft.lto or draft.chance(0.35), draft.names("hook", 2, 3)
    overridden, body = draft.rng.choice(names), f"{draft.work()} {draft.own_ending()}"
    draft.interposed |= not weak
    for name in names:
        is_weak = weak and (name == overridden or draft.chance(0.5))
        draft.export(name, body, prefix="__attribute__((weak))" * is_weak)
        draft.call(name)
    draft.driver.append(f"u32 {overridden}(u32 a, u32 b) {{ return a - b + {draft.number()}u; }}")
    if weak:  # clang may inline a library's own function, but never a weak one
        draft.export(user := draft.name("user"), f"a = {overridden}(a, b); {draft.own_ending()}")
        draft.call(user)


def shared_code(draft: Draft) -> None:
    """Add functions with code in common and a table each. The driver needs only some, and a link drops the rest."""
    names, helper = draft.names("task", 2, 4), draft.name("mix")
    draft.add(f"static u32 {helper}(u32 a, u32 b) {{ {draft.steps(3, 9)} return a ^ b; }}")
    common = " ".join(f"note({draft.term('ab')});" for _ in range(draft.rng.randint(0, 6)))
    for name in names:
        size = draft.rng.choice((4, 16, 200))
        draft.add(f"static const u8 {name}_table[{size}] = {{{draft.rng.randrange(256)}, 1, {len(names)}}};")
        mixed = f"a = {helper}({draft.term('ab')}, b);" * draft.chance(0.8)
        draft.export(name, f"{mixed} note_bytes({name}_table, {size}); {common} {draft.own_ending()}")
    for name in draft.rng.sample(names, draft.rng.randint(1, len(names))):
        draft.call(name)


def classes(draft: Draft) -> None:
    """Add C++: twin classes, inline functions and templates that files share, and an alias."""
    draft.cxx = True
    base, inline, counter = draft.name("Base"), draft.name("blend"), draft.name("counted")
    kinds, second, method = draft.names("Kind", 2, 2), draft.second_file(), draft.steps(2, 5)
    shared = [
        f"struct {base} {{ u32 held; virtual u32 step(u32 a) {{ return a; }} }};",
        f"inline u32 {inline}(u32 a, u32 b) {{ {draft.work()} return a + b; }}",
        f"template <int N> u32 {counter}(u32 a) {{ static u32 b; {draft.steps(2, 4)} return a + ++b; }}",
    ]
    for kind in kinds:
        step = f"u32 b = held; {method if draft.chance(0.7) else draft.steps(2, 5)} return held = a ^ b;"
        shared.append(f"struct {kind} : {base} {{ {kind}(u32); u32 step(u32 a) override {{ {step} }} }};")
    for file in {0, second}:
        draft.add('extern "C++" {\n' + "\n".join(shared) + "\n}", file)
    start = draft.term("a")
    for at, (kind, file) in enumerate(zip(kinds, (0, second), strict=True)):
        draft.add(f'extern "C++" {{ {kind}::{kind}(u32 a) {{ held = {start}; }} }}', draft.rng.choice((0, second)))
        objects = f"{kind} one(a); {draft.rng.choice(kinds)} two(b); {base} *some = &one; if (a & 1) some = &two;"
        uses = f"a = {inline}(some->step(b), a); b += {counter}<{at}>(a); a ^= {counter}<{draft.rng.randint(0, 1)}>(b);"
        draft.export(name := draft.name("use"), f"{objects} {uses} b = {inline}(b, a); {draft.own_ending()}", file)
        draft.call(name)
    draft.declarations.append(f"entry {name}_alias;")
    draft.add(f'u32 {name}_alias(u32, u32) __attribute__((alias("{name}")));', second)
    draft.call(f"{name}_alias")
