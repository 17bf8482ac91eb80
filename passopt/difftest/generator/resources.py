"""Parts of lever programs that a smaller object could harm: by more stack, by more RAM, or by leaking a secret."""

from passopt.difftest.generator.writer import NOINLINE, ProgramWriter

_LEVELS = 200  # so that 4 more bytes in a cycle of calls pass the limit on frame growth many times over


def _buffered(writer: ProgramWriter, file: int) -> str:
    """Add a small function with a buffer, which inlining would move into its caller's frame. Return calls of it."""
    name, size = writer.name("scratch"), writer.rng.randrange(8, 60, 4)
    use = writer.rng.choice((f"fill(bytes, {size}, a); note(bytes[a % {size}]);", *["fill_eight(bytes, a);"] * 3))
    writer.add(f"static void {name}(u32 a) {{ u8 bytes[{size}]; {use} }}", file)
    return " ".join(f"{name}({writer.term('ab')});" for _ in range(writer.rng.choice((1, 2, 2, 2, 3))))


def _cycle(writer: ProgramWriter, names: list[str], parameters: str) -> dict[str, str]:
    """Return how each of `names` is reached: by name, through a pointer, or through a function of the driver's."""
    route, arguments = writer.rng.choice(("name", "name", "pointer", "driver")), parameters.replace("u32 ", "")
    if route == "name":
        return {name: name for name in names}
    for name in names:
        if route == "pointer":
            writer.declarations.append(f"extern u32 (*to_{name})({parameters});")
            writer.driver.append(f"u32 (*to_{name})({parameters}) = {name};")
        else:
            writer.declarations.append(f"u32 to_{name}({parameters});")
            writer.driver.append(f"u32 to_{name}({parameters}) {{ return {name}({arguments}); }}")
    return {name: f"to_{name}" for name in names}


def recursion(writer: ProgramWriter) -> None:
    """Add a cycle of calls that are not tail calls."""
    names, second, parameters = writer.names("descend", 1, 2), writer.second_file(), "u32 n, u32 a, u32 b"
    reached = _cycle(writer, names, parameters)
    for name, following, file in zip(names, (*names[1:], names[0]), (0, second), strict=False):
        deeper = f"a ^= {reached[following]}(n - 1, {writer.term('ab')}, b);"
        others = [_buffered(writer, file) if writer.chance(0.75) else writer.control_flow(), writer.steps(1, 3)]
        others += [writer.control_flow()] * writer.chance(0.3)
        others.insert(writer.rng.randint(0, len(others)), deeper)
        writer.export(name, f"if (!n) return a; {' '.join(others)} note(b); return a;", file, parameters)
    writer.check(names[0], f"note({names[0]}({_LEVELS}, {writer.number()}u, {writer.number()}u));")


def tail_calls(writer: ProgramWriter) -> None:
    """Add a state machine whose states go on to each other by tail calls."""
    names, second, parameters = writer.names("hop", 2, 3), writer.second_file(), "u32 n, u32 a, u32 b"
    reached = _cycle(writer, names, parameters)

    def jump(to: str) -> str:
        arguments = writer.rng.choice(("a + 1, b", "b, a + 3", f"a + b, {writer.term('ab')}", "a + 1, b ^ a"))
        return f"return {reached[to]}(n - 1, {arguments});"

    for at, name in enumerate(names):
        *likely, last = writer.rng.sample(names, len(names))
        choices = " ".join(f"if (a & {1 << bit}) {jump(to)}" for bit, to in enumerate(likely))
        start = writer.rng.choice(("note(a);", "note(a);", writer.steps(1, 2), f"note({writer.term('ab')});"))
        body = f"{start} if (!n) return {writer.term('ab')}; {choices} {jump(last)}"
        writer.export(name, body, second * (at % 2), parameters, NOINLINE)
    writer.check(names[0], f"note({names[0]}({_LEVELS}, {writer.number()}u, {writer.number()}u));")


def call_chain(writer: ProgramWriter) -> None:
    """Add a chain of calls, in which each frame could grow by less than the limit and the whole by more."""
    names, deeper = writer.names("layer", 3, 4), ""
    for name in names:
        writer.export(name, f"{deeper} {_buffered(writer, 0)} return {writer.term('ab')};", prefix=NOINLINE)
        deeper = f"a += {name}(b, {writer.term('ab')});"
    writer.call(names[-1])


def tables(writer: ProgramWriter) -> None:
    """Add tables that nothing writes, so that they need no RAM even where they are not declared const."""
    names, reader, size = writer.names("table", 2, 3), writer.name("read"), writer.rng.choice((8, 32, 128))
    element, const = writer.rng.choice(("u8", "unsigned short", "u32")), "const " * writer.chance(0.2)
    for name in names:
        values = ", ".join(str(writer.rng.randrange(256)) for _ in range(writer.rng.choice((1, 5, 8))))
        writer.add(f"static {const}{element} {name}[{size}] = {{{values}}};")
    places = (f"a >> {at * writer.rng.randint(3, 9)} & {size - 1}" for at in range(writer.rng.choice((1, 1, 2))))
    reads = (f"(u32)from[{place}]" + f" * {writer.rng.randint(2, 9)}" * writer.chance(0.5) for place in places)
    writer.add(f"static u32 {reader}({const}{element} *from, u32 a) {{ return {' + '.join(reads)}; }}")
    for name in writer.names("look_up", 2, 4):
        uses = (f"{to} += {reader}({writer.rng.choice(names)}, {writer.term('ab')});" for to in "ab")
        arms = " ".join(f"case {at}: a = {writer.number()}u; break;" for at in range(writer.rng.randint(4, 7)))
        switch = f"switch (b & 7) {{ {arms} }}" * writer.chance(0.2)
        writer.export(name, f"{' '.join(uses)} {switch} return a ^ b;")
        writer.call(name)


def _select(writer: ProgramWriter) -> str:
    """Return statements in which the secret `s` chooses a value, by a conditional expression or by a mask."""
    bit, value = f"s >> {writer.rng.choice((0, 0, 3, 31))} & 1", writer.term("ab")
    condition = writer.rng.choice((bit, bit, "s < b", "s == 0", "(int)s < 0"))
    if writer.chance(0.45):  # one round of a multiplication: without a conditional move, clang makes a mask of it
        total, operator = writer.rng.choice(("a", "wide", "wide")), writer.rng.choice("^^|")
        addend = "b" if total == "a" else "other"
        return f"{total} = s & 1 ? {total} {operator} {addend} : {total}; {addend} <<= {writer.rng.randint(1, 3)};"
    return writer.rng.choice(
        (
            f"a = {condition} ? a {writer.rng.choice('^+|')} {value} : a;",
            f"wide = {condition} ? wide ^ ((u64)b << 32 | a) : wide;",
            f"{{ u32 one = {value}, two = {writer.term('ab')}; a += {condition} ? one : two; }}",
            f"a ^= {value} & -(u32)({condition});",
            f"{{ u32 swap = (a ^ b) & -(u32)({condition}); a ^= swap; b ^= swap; }}",
            "a += (s + b < s); b -= s;",
            f"a |= s ^ {value}; b += ((a | -a) >> 31);",
        )
    )


def selects(writer: ProgramWriter) -> None:
    """Add functions whose first argument is a secret."""
    for name in writer.names("choose", 1, 2):
        code = " ".join(f"{_select(writer)} {writer.steps(0, 1)}" for _ in range(writer.rng.choice((1, 1, 2))))
        if writer.chance(0.7):
            code = f"for (int i = 0; i < {writer.rng.choice((5, 16, 32))}; i++) {{ {code} s >>= 1; }}"
        start = f"u32 a = {writer.number()}u; u64 wide = 0, other = (u64)b << 32 | {writer.term('b')};"
        body = f"{start} {code} return a + b + (u32)wide + (u32)(wide >> 32);"
        writer.export(name, body, parameters="u32 s, u32 b")
        writer.secret_functions.append(name)
        writer.call(name)


def wipes(writer: ProgramWriter) -> None:
    """Add functions that keep keys on the stack, and clear them through a helper before they return."""
    record, helper, keys = writer.name("Keys"), writer.name("forget"), writer.names("key", 2, 4)
    fields = " ".join(f"u32 {key}[{writer.rng.choice((6, 8, 12))}], {key}_uses;" for key in keys)
    wipe = writer.rng.choice(
        (
            *("__builtin_memset(k->KEY, 0, sizeof k->KEY);",) * 3,
            "for (u32 i = 0; i < sizeof k->KEY / 4; i++) k->KEY[i] = 0;",
            "for (u32 i = 0; i < sizeof k->KEY / 4; i++) ((volatile u32 *)k->KEY)[i] = 0;",
            '__builtin_memset(k->KEY, 0, sizeof k->KEY); __asm__ volatile("" : : "r"(k) : "memory");',
        )
    )
    last_use = f"note(k->{keys[0]}_uses);" * writer.chance(0.7)
    writer.add(f"struct {record} {{ {fields} }};")
    wiping = " ".join(wipe.replace("KEY", key) for key in keys)
    writer.add(f"static void {helper}(struct {record} *k) {{ {last_use} {wiping} }}")
    filling = " ".join(f"fill_key(k.{key}, sizeof k.{key});" for key in keys)
    for name in writer.names("seal", 2, 3):
        use = f"k.{keys[0]}_uses = {writer.term('ab')}; note_bytes(k.{writer.rng.choice(keys)}, 8);"
        writer.export(name, f"struct {record} k; {filling} {use} {helper}(&k); return {writer.term('ab')};")
        writer.call(name)
