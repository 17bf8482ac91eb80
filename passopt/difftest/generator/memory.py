"""Parts whose stack or RAM a smaller object could raise."""

from passopt.difftest.generator.drafts import NOINLINE, Draft

_LEVELS = 200  # so that 4 more bytes in a cycle of calls pass the limit on frame growth many times over


def _buffered(draft: Draft, file: int) -> str:
    """Add a small function with a buffer, which inlining would move into its caller's frame. Return calls of it."""
    name, size = draft.name("scratch"), draft.rng.randrange(8, 60, 4)
    use = draft.rng.choice((f"fill(bytes, {size}, a); note(bytes[a % {size}]);", *["fill_eight(bytes, a);"] * 3))
    draft.add(f"static void {name}(u32 a) {{ u8 bytes[{size}]; {use} }}", file)
    return " ".join(f"{name}({draft.term('ab')});" for _ in range(draft.rng.choice((1, 2, 2, 2, 3))))


def _cycle(draft: Draft, names: list[str], parameters: str) -> dict[str, str]:
    """Return how each of `names` is reached: by name, through a pointer, or through a function of the driver's."""
    route, arguments = draft.rng.choice(("name", "name", "pointer", "driver")), parameters.replace("u32 ", "")
    if route == "name":
        return {name: name for name in names}
    for name in names:
        if route == "pointer":
            draft.declarations.append(f"extern u32 (*to_{name})({parameters});")
            draft.driver.append(f"u32 (*to_{name})({parameters}) = {name};")
        else:
            draft.declarations.append(f"u32 to_{name}({parameters});")
            draft.driver.append(f"u32 to_{name}({parameters}) {{ return {name}({arguments}); }}")
    return {name: f"to_{name}" for name in names}


def recursion(draft: Draft) -> None:
    """Add a cycle of calls that are not tail calls."""
    names, second, parameters = draft.names("descend", 1, 2), draft.second_file(), "u32 n, u32 a, u32 b"
    reached = _cycle(draft, names, parameters)
    for name, following, file in zip(names, (*names[1:], names[0]), (0, second), strict=False):
        deeper = f"a ^= {reached[following]}(n - 1, {draft.term('ab')}, b);"
        others = [_buffered(draft, file) if draft.chance(0.75) else draft.control_flow(), draft.steps(1, 3)]
        others += [draft.control_flow()] * draft.chance(0.3)
        others.insert(draft.rng.randint(0, len(others)), deeper)
        draft.export(name, f"if (!n) return a; {' '.join(others)} note(b); return a;", file, parameters)
    draft.probe(names[0], f"note({names[0]}({_LEVELS}, {draft.number()}u, {draft.number()}u));")


def tail_calls(draft: Draft) -> None:
    """Add a state machine whose states go on to each other by tail calls."""
    names, second, parameters = draft.names("hop", 2, 3), draft.second_file(), "u32 n, u32 a, u32 b"
    reached = _cycle(draft, names, parameters)

    def jump(to: str) -> str:
        arguments = draft.rng.choice(("a + 1, b", "b, a + 3", f"a + b, {draft.term('ab')}", "a + 1, b ^ a"))
        return f"return {reached[to]}(n - 1, {arguments});"

    for at, name in enumerate(names):
        *likely, last = draft.rng.sample(names, len(names))
        choices = " ".join(f"if (a & {1 << bit}) {jump(to)}" for bit, to in enumerate(likely))
        start = draft.rng.choice(("note(a);", "note(a);", draft.steps(1, 2), f"note({draft.term('ab')});"))
        body = f"{start} if (!n) return {draft.term('ab')}; {choices} {jump(last)}"
        draft.export(name, body, second * (at % 2), parameters, NOINLINE)
    draft.probe(names[0], f"note({names[0]}({_LEVELS}, {draft.number()}u, {draft.number()}u));")


def call_chain(draft: Draft) -> None:
    """Add a chain of calls, in which each frame could grow by less than the limit and the whole by more."""
    names, deeper = draft.names("layer", 3, 4), ""
    for name in names:
        draft.export(name, f"{deeper} {_buffered(draft, 0)} return {draft.term('ab')};", prefix=NOINLINE)
        deeper = f"a += {name}(b, {draft.term('ab')});"
    draft.call(names[-1])


def tables(draft: Draft) -> None:
    """Add tables that nothing writes, so that they need no RAM even where they are not declared const."""
    names, reader, size = draft.names("table", 2, 3), draft.name("read"), draft.rng.choice((8, 32, 128))
    element, const = draft.rng.choice(("u8", "unsigned short", "u32")), "const " * draft.chance(0.2)
    for name in names:
        values = ", ".join(str(draft.rng.randrange(256)) for _ in range(draft.rng.choice((1, 5, 8))))
        draft.add(f"static {const}{element} {name}[{size}] = {{{values}}};")
    places = (f"a >> {at * draft.rng.randint(3, 9)} & {size - 1}" for at in range(draft.rng.choice((1, 1, 2))))
    reads = (f"(u32)from[{place}]" + f" * {draft.rng.randint(2, 9)}" * draft.chance(0.5) for place in places)
    draft.add(f"static u32 {reader}({const}{element} *from, u32 a) {{ return {' + '.join(reads)}; }}")
    for name in draft.names("look_up", 2, 4):
        uses = (f"{to} += {reader}({draft.rng.choice(names)}, {draft.term('ab')});" for to in "ab")
        arms = " ".join(f"case {at}: a = {draft.number()}u; break;" for at in range(draft.rng.randint(4, 7)))
        switch = f"switch (b & 7) {{ {arms} }}" * draft.chance(0.2)
        draft.export(name, f"{' '.join(uses)} {switch} return a ^ b;")
        draft.call(name)
