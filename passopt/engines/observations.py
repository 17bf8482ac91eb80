"""What a client of the environment may ask to see of a function, beside the policy's features."""

from array import array
from collections.abc import Collection
from itertools import chain
from typing import Protocol

from msgspec import Struct

from passopt.engines.autophase import autophase
from passopt.engines.flow_graph import NODE_LABELS, NODE_TYPES, FlowGraph, FunctionReader, Value, flow_graph

_LARGEST_NUMBER = 2**31 - 1  # of a graph's arrays
_LABELS, _TYPES = ({name: index for index, name in enumerate(names)} for names in (NODE_LABELS, NODE_TYPES))


class Observations(Struct, frozen=True):
    """The observations of one function. Those that were not asked for are empty."""

    ir: bytes = b""
    bitcode: bytes = b""
    assembly: bytes = b""
    autophase: tuple[int, ...] = ()
    nodes: bytes = b""  # 32-bit integers, five for each node
    edges: bytes = b""  # four for each edge


class SliceReader(FunctionReader[Value], Protocol[Value]):
    """Reads a slice as a whole too."""

    def ir(self) -> bytes: ...

    def bitcode(self) -> bytes: ...

    def assembly(self) -> bytes: ...


def _node_rows(graph: FlowGraph) -> bytes:
    rows = (
        (_LABELS[label], _TYPES[kind], bits, max(-_LARGEST_NUMBER, min(_LARGEST_NUMBER, value)), block)
        for label, kind, bits, value, block in graph.nodes
    )
    return array("i", chain.from_iterable(rows)).tobytes()


def observe(reader: SliceReader[Value], kinds: Collection[str]) -> Observations:
    """Return the observations that `kinds` name, and do no work for the others."""
    graph = flow_graph(reader) if "graph" in kinds or "autophase" in kinds else FlowGraph([], [])
    return Observations(
        ir=reader.ir() if "ir" in kinds else b"",
        bitcode=reader.bitcode() if "bitcode" in kinds else b"",
        autophase=tuple(autophase(graph)) if "autophase" in kinds else (),
        nodes=_node_rows(graph) if "graph" in kinds else b"",
        edges=array("i", chain.from_iterable(graph.edges)).tobytes() if "graph" in kinds else b"",
        assembly=reader.assembly() if "assembly" in kinds else b"",  # last, as the code generator changes the IR
    )
