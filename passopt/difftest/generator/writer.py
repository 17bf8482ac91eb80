"""Writing a random C program part by part, with random arithmetic to fill its functions."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

NOINLINE = "__attribute__((noinline))"


@dataclass
class ProgramWriter:
    """Collects a program's code, in the subset of C that is also C++. Arithmetic is unsigned, so it is defined."""

    rng: random.Random
    target: str
    lto: bool
    kind: str = ""  # of the part being written
    files: list[list[str]] = field(default_factory=lambda: [[], []])  # passopt works on those that are not empty
    declarations: list[str] = field(default_factory=list)  # for every file and the driver
    driver: list[str] = field(default_factory=list)  # definitions that passopt never sees
    checks: list[tuple[str, str]] = field(default_factory=list)  # a label, and statements for the driver's main
    secret_functions: list[str] = field(default_factory=list)
    cxx: bool = False
    floats: bool = False
    interposed: bool = False  # the files stand for a shared library, so the driver's definitions win over theirs
    _names: int = 0

    def name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def names(self, stem: str, fewest: int, most: int) -> list[str]:
        return [self.name(stem) for _ in range(self.rng.randint(fewest, most))]

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def second_file(self) -> int:
        """Return the index of a file for the other half of a part: mostly the first again, which costs less."""
        return int(self.chance(0.9 if self.lto else 0.25))

    def add(self, text: str, file: int = 0) -> None:
        self.files[file].append(text)

    def export(self, name: str, body: str, file: int = 0, parameters: str = "u32 a, u32 b", prefix: str = "") -> None:
        self.declarations.append(f"u32 {name}({parameters});")
        self.add(f"{prefix} u32 {name}({parameters}) {{\n    {body}\n}}".lstrip(), file)

    def check(self, name: str, statements: str) -> None:
        self.checks.append((f"{self.kind} ({name})", statements))

    def call(self, name: str) -> None:
        """Have the driver call a function of two numbers with small, large and random ones."""
        pairs = [(0, 1), (0xFFFFFFFF, 0x80000000), *((self.rng.getrandbits(32), self.number()) for _ in range(4))]
        self.check(name, " ".join(f"note({name}({a}u, {b}u));" for a, b in pairs))

    def number(self) -> int:
        return self.rng.getrandbits(self.rng.choice((3, 5, 7, 12, 32))) + 1 & 0xFFFFFFFF

    def term(self, variables: Sequence[str]) -> str:
        """Return an expression with no branch, no side effect and no library call."""
        x, y, shift = self.rng.choice(variables), self.rng.choice(variables), self.rng.randint(1, 31)
        forms = (x, f"({x} >> {shift})", f"({x} << {shift})", f"({x} * {self.number()}u)", f"({x} & {y})")
        more = (f"({x} | {self.number()}u)", f"({x} + {self.number()}u)", f"({x} * {y})", f"({x} ^ {y} >> {shift})")
        return self.rng.choice((*forms, *more))

    def steps(self, fewest: int, most: int, variables: Sequence[str] = "ab") -> str:
        """Return straight-line statements. Each can be undone, so a wrong value stays wrong to the end."""
        statements, first = [], self.rng.randrange(len(variables))
        for at in range(self.rng.randint(fewest, most)):
            changed = variables[(first + at) % len(variables)]
            others = [name for name in variables if name != changed]
            statements.append(f"{changed} {self.rng.choice('+-^')}= {self.term(others)};")
        return " ".join(statements)

    def control_flow(self) -> str:
        """Return a statement on `a` and `b` that branches or loops."""
        pick, number = self.rng.randint, self.number()
        match pick(0, 4):
            case 0:
                return f"if ({self.term('ab')} > {number}u) {{ {self.steps(1, 2)} }} else {{ {self.steps(1, 2)} }}"
            case 1:
                return f"for (u32 i = 0, n = b & 7; i < n; i++) {{ a += {self.term('bi')}; {self.steps(0, 2)} }}"
            case 2:
                inner = f"for (int j = 0; j < m; j++) a += (u32)(i * j) ^ {self.term('ab')};"
                return f"for (int i = 0, n = a & 3, m = b & 7; i < n; i++) {inner}"
            case 3:
                arms = (f"case {at}: {self.steps(1, 1)} {'break;' * self.chance(0.8)}" for at in range(pick(3, 6)))
                return f"switch (a & 7) {{ {' '.join(arms)} }}"
            case _:
                return f"if (a & {1 << pick(0, 4)} && b > {number}u) note({self.term('ab')}); else b += a / (b | 1);"

    def work(self) -> str:
        return f"{self.steps(0, 2)} {self.control_flow()} {self.steps(1, 2)}"

    def own_ending(self) -> str:
        """Return statements that keep one function from being equal to its neighbours."""
        notes = " ".join(f"note({self.term('ab')});" for _ in range(self.rng.randint(0, 2)))
        return f"{notes} return a {self.rng.choice('+-^')} {self.term('b')};"
