"""The 56 counts of AutoPhase (Haj-Ali et al., MLSys 2020), under the names and in the order that CompilerGym has."""

from collections import Counter, defaultdict

from passopt.engines.flow_graph import CONTROL, DATA, FlowGraph, Node

AUTOPHASE_NAMES = tuple(
    """BBNumArgsHi BBNumArgsLo onePred onePredOneSuc onePredTwoSuc oneSuccessor twoPred twoPredOneSuc twoEach
    twoSuccessor morePreds BB03Phi BBHiPhi BBNoPhi BeginPhi BranchCount returnInt CriticalCount NumEdges const32Bit
    const64Bit numConstZeroes numConstOnes UncondBranches binaryConstArg NumAShrInst NumAddInst NumAllocaInst NumAndInst
    BlockMid BlockLow NumBitCastInst NumBrInst NumCallInst NumGetElementPtrInst NumICmpInst NumLShrInst NumLoadInst
    NumMulInst NumOrInst NumPHIInst NumRetInst NumSExtInst NumSelectInst NumShlInst NumStoreInst NumSubInst NumTruncInst
    NumXorInst NumZExtInst TotalBlocks TotalInsts TotalMemInst TotalFuncs ArgsPhi testUnary""".split()
)
_OPCODE_COUNTS = {name: name[3:-4].lower() for name in AUTOPHASE_NAMES if name[:3] + name[-4:] == "NumInst"}
_BINARY = frozenset("add fadd sub fsub mul fmul udiv sdiv fdiv urem srem frem shl lshr ashr and or xor".split())
_UNARY = """alloca load va_arg extractvalue fneg trunc zext sext fptoui fptosi uitofp sitofp fptrunc fpext ptrtoint
    ptrtoaddr inttoptr bitcast addrspacecast""".split()
_MEMORY = ("getelementptr", "load", "store", "call", "invoke", "alloca")
_CONSTANTS = frozenset({"integer", "constant", "global", "function"})


def autophase(graph: FlowGraph) -> list[int]:
    """Return one function's counts. Two edges between the same blocks count as two, as they do in LLVM."""
    nodes = graph.nodes
    blocks, operands, targets = defaultdict[int, list[int]](list), defaultdict[int, list[Node]](list), defaultdict(list)
    for at, node in enumerate(nodes):
        if node.block >= 0:
            blocks[node.block].append(at)
    for source, target, kind, _ in graph.edges:
        if kind == DATA:
            operands[target].append(nodes[source])
        elif kind == CONTROL and source == blocks[nodes[source].block][-1]:
            targets[nodes[source].block].append(nodes[target].block)
    entered = Counter(target for each in targets.values() for target in each)
    degrees = Counter((entered[block], len(targets[block])) for block in blocks)
    phis = [[at for at in block if nodes[at].label == "phi"] for block in blocks.values()]
    phi_inputs = [sum(len(operands[at]) for at in each) for each in phis]
    integers = [node for each in operands.values() for node in each if node.label == "integer"]
    opcodes = Counter(node.label for node in nodes if node.block >= 0)
    used = [(nodes[at], each) for at, each in operands.items() if each]
    counts = {
        "BBNumArgsHi": sum(count > 5 for count in phi_inputs),
        "BBNumArgsLo": sum(1 <= count <= 5 for count in phi_inputs),
        "onePred": sum(count == 1 for count in entered.values()),
        "onePredOneSuc": degrees[1, 1],
        "onePredTwoSuc": degrees[1, 2],
        "oneSuccessor": sum(len(each) == 1 for each in targets.values()),
        "twoPred": sum(count == 2 for count in entered.values()),
        "twoPredOneSuc": degrees[2, 1],
        "twoEach": degrees[2, 2],
        "twoSuccessor": sum(len(each) == 2 for each in targets.values()),
        "morePreds": sum(count > 2 for count in entered.values()),
        "BB03Phi": sum(1 <= len(each) <= 3 for each in phis),
        "BBHiPhi": sum(len(each) > 3 for each in phis),
        "BBNoPhi": sum(not each for each in phis),
        "BeginPhi": sum(map(bool, phis)),
        "BranchCount": opcodes["br"],
        "returnInt": sum((n.label, n.type, each[-1].label) == ("call", "integer", "function") for n, each in used),
        "CriticalCount": sum(entered[target] > 1 for each in targets.values() if len(each) > 1 for target in each),
        "NumEdges": entered.total(),
        "const32Bit": sum(node.bits == 32 for node in integers),
        "const64Bit": sum(node.bits == 64 for node in integers),
        "numConstZeroes": sum(node.value == 0 for node in integers),
        "numConstOnes": sum(node.value == 1 for node in integers),
        "UncondBranches": opcodes["br"] - sum(node.label == "br" for node, _ in used),
        "binaryConstArg": sum(n.label in _BINARY and any(one.label in _CONSTANTS for one in each) for n, each in used),
        "BlockMid": sum(15 <= len(block) <= 500 for block in blocks.values()),
        "BlockLow": sum(len(block) < 15 for block in blocks.values()),
        "TotalBlocks": len(blocks),
        "TotalInsts": opcodes.total(),
        "TotalMemInst": sum(opcodes[name] for name in _MEMORY),
        "TotalFuncs": 1,
        "ArgsPhi": sum(phi_inputs),
        "testUnary": sum(opcodes[name] for name in _UNARY),
        **{name: opcodes[opcode] for name, opcode in _OPCODE_COUNTS.items()},
    }
    return [counts[name] for name in AUTOPHASE_NAMES]
