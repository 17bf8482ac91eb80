from collections import Counter

import numpy as np
import pytest

from passopt.engines.autophase import AUTOPHASE_NAMES
from passopt.engines.flow_graph import CONTROL, DATA, INCOMING, NODE_LABELS, NODE_TYPES
from passopt.engines.interface import Slice

IR = b"""
target triple = "x86_64-unknown-linux-gnu"
@table = external global [4 x i64]
declare i32 @next(i128)
define i32 @"pick, label %x"(i32 %key, ptr %other) {
entry:
  %slot = alloca i32
  switch i32 %key, label %loop [ i32 0, label %done
                                 i32 1, label %done
                                 i32 -7, label %lookup ]
lookup:
  %at = getelementptr [4 x i64], ptr @table, i64 0, i64 1
  %wide = load i64, ptr %at
  %item = trunc i64 %wide to i32
  br label %loop
loop:
  %i = phi i32 [ 1, %entry ], [ %item, %lookup ], [ %sum, %loop ]
  %direct = call i32 @next(i128 18446744073709551616)
  %indirect = call i32 %other(i1 true)
  %less = sub i32 9, %direct
  %sum = add i32 %i, %less
  %again = icmp ne i32 %sum, %indirect
  br i1 %again, label %loop, label %done
done:
  %result = phi i32 [ 0, %entry ], [ 0, %entry ], [ %sum, %loop ]
  ret i32 %result
}
"""
# Counted by hand. The others are 0.
COUNTS = """BBNumArgsLo=2 onePred=1 onePredOneSuc=1 oneSuccessor=1 twoSuccessor=1 morePreds=2 BB03Phi=2 BBNoPhi=2
    BeginPhi=2 BranchCount=2 returnInt=1 CriticalCount=5 NumEdges=7 const32Bit=8 const64Bit=2 numConstZeroes=4
    numConstOnes=5 UncondBranches=1 binaryConstArg=1 NumAddInst=1 NumAllocaInst=1 BlockLow=4 NumBrInst=2 NumCallInst=2
    NumGetElementPtrInst=1 NumICmpInst=1 NumLoadInst=1 NumPHIInst=2 NumRetInst=1 NumSubInst=1 NumTruncInst=1
    TotalBlocks=4 TotalInsts=15 TotalMemInst=5 TotalFuncs=1 ArgsPhi=6 testUnary=3"""


@pytest.fixture(params=["pool", "embedded_pool"])
def observe(request):
    pool = request.getfixturevalue(request.param)
    return lambda *kinds, ir=IR, passes=(): pool.observe(Slice("", ir, ()), passes, kinds)


def test_autophase_has_the_published_counts(observe):
    found = Counter(dict(zip(AUTOPHASE_NAMES, observe("autophase").autophase, strict=True)))
    assert len(found) == 56
    assert {f"{name}={count}" for name, count in (+found).items()} == set(COUNTS.split())


def test_the_graph_has_each_operand_and_each_successor_in_its_place(observe):
    found = observe("graph")
    nodes, edges = np.frombuffer(found.nodes, "<i4").reshape(-1, 5), np.frombuffer(found.edges, "<i4").reshape(-1, 4)

    def into(target, kind):
        return [
            source for source, to, of, _ in sorted(edges.tolist(), key=lambda e: e[3]) if (to, of) == (target, kind)
        ]

    def described(indices):
        return [(NODE_LABELS[label], NODE_TYPES[kind], bits, value) for label, kind, bits, value, _ in nodes[indices]]

    assert nodes[:17, 4].tolist() == [0] * 2 + [1] * 4 + [2] * 7 + [3] * 2 + [-1] * 2
    cases = [("integer", "integer", 32, value) for value in (0, 1, -7)]
    assert described(into(1, DATA)) == [("argument", "integer", 32, 0), *cases]
    assert described(into(7, DATA)) == [("integer", "integer", 128, 2**31 - 1), ("function", "pointer", 0, 0)]
    assert (into(6, DATA), into(6, INCOMING)) == ([into(1, DATA)[2], 4, 10], [1, 5, 12])
    control = edges[edges[:, 2] == CONTROL]
    assert [control[control[:, 0] == source, 1].tolist() for source in (0, 1, 12, 14)] == [
        [1],
        [6, 13, 13, 2],
        [6, 13],
        [],
    ]


def test_the_code_is_that_after_the_passes_and_only_what_is_asked_for_is_made(observe):
    found = observe("ir", "bitcode", "assembly", passes=["lower-switch"])
    assert b"switch" not in found.ir and b"next" in found.assembly and not (found.autophase or found.nodes)
    counts = [observe("autophase", ir=ir).autophase for ir in (found.ir, found.bitcode, IR)]
    assert counts[0] == counts[1] != counts[2]
    assert not observe("autophase").assembly
