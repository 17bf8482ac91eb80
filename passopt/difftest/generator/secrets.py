"""Parts that hold a secret, which a smaller object could give away."""

from passopt.difftest.generator.drafts import Draft


def _select(draft: Draft) -> str:
    """Return statements in which the secret `s` chooses a value, by a conditional expression or by a mask."""
    bit, value = f"s >> {draft.rng.choice((0, 0, 3, 31))} & 1", draft.term("ab")
    condition = draft.rng.choice((bit, bit, "s < b", "s == 0", "(int)s < 0"))
    if draft.chance(0.45):  # one round of a multiplication: without a conditional move, clang makes a mask of it
        total, operator = draft.rng.choice(("a", "wide", "wide")), draft.rng.choice("^^|")
        addend = "b" if total == "a" else "other"
        return f"{total} = s & 1 ? {total} {operator} {addend} : {total}; {addend} <<= {draft.rng.randint(1, 3)};"
    return draft.rng.choice(
        (
            f"a = {condition} ? a {draft.rng.choice('^+|')} {value} : a;",
            f"wide = {condition} ? wide ^ ((u64)b << 32 | a) : wide;",
            f"{{ u32 one = {value}, two = {draft.term('ab')}; a += {condition} ? one : two; }}",
            f"a ^= {value} & -(u32)({condition});",
            f"{{ u32 swap = (a ^ b) & -(u32)({condition}); a ^= swap; b ^= swap; }}",
            "a += (s + b < s); b -= s;",
            f"a |= s ^ {value}; b += ((a | -a) >> 31);",
        )
    )


def selects(draft: Draft) -> None:
    """Add functions whose first argument is a secret."""
    for name in draft.names("choose", 1, 2):
        code = " ".join(f"{_select(draft)} {draft.steps(0, 1)}" for _ in range(draft.rng.choice((1, 1, 2))))
        if draft.chance(0.7):
            code = f"for (int i = 0; i < {draft.rng.choice((5, 16, 32))}; i++) {{ {code} s >>= 1; }}"
        start = f"u32 a = {draft.number()}u; u64 wide = 0, other = (u64)b << 32 | {draft.term('b')};"
        body = f"{start} {code} return a + b + (u32)wide + (u32)(wide >> 32);"
        draft.export(name, body, parameters="u32 s, u32 b")
        draft.secret_functions.append(name)
        draft.call(name)


def wipes(draft: Draft) -> None:
    """Add functions that keep keys on the stack, and clear them through a helper before they return."""
    record, helper, keys = draft.name("Keys"), draft.name("forget"), draft.names("key", 2, 4)
    fields = " ".join(f"u32 {key}[{draft.rng.choice((6, 8, 12))}], {key}_uses;" for key in keys)
    wipe = draft.rng.choice(
        (
            *("__builtin_memset(k->KEY, 0, sizeof k->KEY);",) * 3,
            "for (u32 i = 0; i < sizeof k->KEY / 4; i++) k->KEY[i] = 0;",
            "for (u32 i = 0; i < sizeof k->KEY / 4; i++) ((volatile u32 *)k->KEY)[i] = 0;",
            '__builtin_memset(k->KEY, 0, sizeof k->KEY); __asm__ volatile("" : : "r"(k) : "memory");',
        )
    )
    last_use = f"note(k->{keys[0]}_uses);" * draft.chance(0.7)
    draft.add(f"struct {record} {{ {fields} }};")
    wiping = " ".join(wipe.replace("KEY", key) for key in keys)
    draft.add(f"static void {helper}(struct {record} *k) {{ {last_use} {wiping} }}")
    filling = " ".join(f"fill_key(k.{key}, sizeof k.{key});" for key in keys)
    for name in draft.names("seal", 2, 3):
        use = f"k.{keys[0]}_uses = {draft.term('ab')}; note_bytes(k.{draft.rng.choice(keys)}, 8);"
        draft.export(name, f"struct {record} k; {filling} {use} {helper}(&k); return {draft.term('ab')};")
        draft.call(name)
