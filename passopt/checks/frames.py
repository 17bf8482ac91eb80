"""What a function's code shows of its stack, beyond the size that the compiler reports for its frame."""

from passopt.checks.machine.code import Function
from passopt.checks.machine.operations import SP, Compute, InstructionSet, Offset, Sum


def sized_at_run_time(function: Function, instruction_set: InstructionSet) -> bool:
    """Return whether it works out a lower stack pointer in a register, as for a variable-length array."""
    copies, lowered = {SP}, set[str]()
    for each in function.operations:
        if type(each) is Offset and each.to == SP:
            if each.source in lowered - instruction_set.frame_pointers:
                return True
        elif type(each) is Offset and each.source in copies and each.to not in instruction_set.frame_pointers:
            (lowered if each.amount < 0 else copies).add(each.to)
        elif type(each) is Sum and each.first in copies and each.to != SP:
            lowered.add(each.to)
        elif type(each) is Compute and not copies.isdisjoint(each.sources):  # Arm shifts the size as it subtracts
            lowered.update(set(each.to) - {SP})
    return False
