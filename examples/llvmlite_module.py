"""Builds a module with llvmlite, and writes the smallest object that passopt finds: python llvmlite_module.py OUT.o

It defines `long sum_of_squares(long n)`, `sum_of_cubes` and `sum_of_fourths`, for C to call.
"""

import sys
from pathlib import Path

from llvmlite import ir

import passopt

LONG = ir.IntType(64)


def add_power_sum(module: ir.Module, name: str, power: int) -> None:
    function = ir.Function(module, ir.FunctionType(LONG, [LONG]), name)
    # LLVM takes the size level from each function's attributes, which clang adds for C and nobody adds here.
    for attribute in ("minsize", "optsize", "nounwind"):
        function.attributes.add(attribute)
    entry, test, body, done = (function.append_basic_block(label) for label in ("entry", "test", "body", "done"))

    builder = ir.IRBuilder(entry)
    total, counter = builder.alloca(LONG), builder.alloca(LONG)
    builder.store(LONG(0), total)
    builder.store(LONG(1), counter)
    builder.branch(test)

    builder.position_at_end(test)
    term = count = builder.load(counter)
    builder.cbranch(builder.icmp_signed("<=", count, function.args[0]), body, done)

    builder.position_at_end(body)
    for _ in range(power - 1):
        term = builder.mul(term, count)
    builder.store(builder.add(builder.load(total), term), total)
    builder.store(builder.add(count, LONG(1)), counter)
    builder.branch(test)

    builder.position_at_end(done)
    builder.ret(builder.load(total))


module = ir.Module("power_sums")
for power, name in enumerate(("squares", "cubes", "fourths"), 2):
    add_power_sum(module, f"sum_of_{name}", power)

result = passopt.optimise_module(module)
Path(sys.argv[1]).write_bytes(result.object_code)
print(f"{result.bytes} bytes against the baseline's {result.baseline_bytes}")

assert passopt.optimise_module(module, plan=result.plan).object_code == result.object_code
