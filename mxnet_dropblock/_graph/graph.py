"""The graph type that all passes work on."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any, Iterator, Mapping, NamedTuple

import mxnet as mx

from .._runtime import checks, symbols
from .._runtime.schemas import PORTABLE_PREFIX, SCHEMAS, Port, Schema
from . import records


class Output(NamedTuple):
    """One output of a node. That node is called the output's *producer*."""

    node: Node
    position: int = 0
    version: int = 0  # MXNet counts the writes to an auxiliary state here.


@dataclass(eq=False, repr=False)
class Node:
    op: str  # The operator's name, or "null" for a variable.
    name: str
    attrs: dict[str, str] = field(default_factory=dict)
    inputs: list[Output] = field(default_factory=list)
    control_deps: list[Node] = field(default_factory=list)
    subgraphs: list[Graph] = field(default_factory=list)  # The body of a foreach is an example.

    @property
    def is_variable(self) -> bool:
        return self.op == "null"

    @property
    def is_portable(self) -> bool:
        return self.op.startswith(PORTABLE_PREFIX)

    @property
    def operator(self) -> str:
        """The name of the node's operator, without the prefix that it has in the portable form."""
        return self.op[len(PORTABLE_PREFIX) :] if self.is_portable else self.op

    @property
    def record(self) -> records.Record | None:
        return records.find(self.attrs.get("__record__"))

    @property
    def schema(self) -> Schema | None:
        """The schema of the node's operator, or None if that operator is not this package's."""
        return SCHEMAS.get(self.operator)

    @property
    def has_one_output(self) -> bool:
        """Whether the node is this package's, and puts out neither its mask nor its state."""
        return bool(self.schema and len(self.schema.visible_outputs(self.attrs)) == 1)

    def argument(self, name: str) -> Any:
        return self.schema.value(self.attrs, name) if self.schema else None

    def inputs_by_port(self) -> dict[Port, Output]:
        return dict(zip(self.schema.inputs(self.attrs) if self.schema else (), self.inputs))

    def named_inputs(self) -> dict[str, Output]:
        return {port.name: output for port, output in self.inputs_by_port().items()}


@dataclass(eq=False, repr=False)
class Graph:
    """A graph, held by its outputs, the *heads*. It contains only the nodes that they need."""

    heads: list[Output]
    attrs: dict[str, Any] = field(default_factory=dict)
    is_numpy: bool = False
    is_subgraph: bool = False

    @classmethod
    def of(cls, symbol: Any) -> Graph:
        checks.instance("symbol", symbol, mx.sym.Symbol, "a Symbol")
        graph = cls.from_json(symbols.to_json(symbol.handle))
        graph.is_numpy = symbols.is_numpy(symbol)
        return graph

    @classmethod
    def from_json(cls, text: str) -> Graph:
        return cls._from_document(json.loads(text, strict=False), False)

    def to_json(self) -> str:
        text = json.dumps(self._to_document(), ensure_ascii=False)
        # MXNet writes the rarer control characters as they are, and cannot read them escaped.
        return re.sub(
            r"\\\\|\\([bf]|u00..)", lambda m: json.loads(f'"{m[0]}"') if m[1] else m[0], text
        )

    def to_symbol(self) -> Any:
        """Returns the graph as a new symbol, whose nodes follow the same records."""
        followed = [(node.record, node.is_portable) for node in self.dropblock_nodes()]
        symbol = symbols.from_json(self.to_json())
        for record, is_portable in followed:
            if record:
                record.keep_for_node(is_portable)
        return symbol.as_np_ndarray() if self.is_numpy else symbol

    def nodes(self) -> list[Node]:
        """Returns the nodes in MXNet's order, each after its producers, without subgraphs."""
        ordered, seen = [], set()
        pending = [(head.node, False) for head in reversed(self.heads)]
        while pending:
            node, is_ready = pending.pop()
            if is_ready:
                ordered.append(node)
            elif node not in seen:
                seen.add(node)
                producers = [each.node for each in node.inputs] + node.control_deps
                pending += [(node, True), *((each, False) for each in reversed(producers))]
        return ordered

    def walk(self) -> Iterator[tuple[Graph, Node]]:
        """Yields each node with the graph that it is in, including the nodes of subgraphs."""
        for node in self.nodes():
            for subgraph in node.subgraphs:
                yield from subgraph.walk()
            yield self, node

    def with_subgraphs(self) -> list[Graph]:
        return list(dict.fromkeys(graph for graph, _ in self.walk()))

    def dropblock_nodes(self) -> list[Node]:
        """Returns the nodes whose operator can be a layer, including those in subgraphs."""
        return [node for _, node in self.walk() if node.schema and node.schema.can_be_layer]

    def consumers(self) -> dict[Node, list[Node]]:
        """Returns, for each node, the nodes that read its outputs."""
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes()}
        for node in list(found):
            for producer in dict.fromkeys(each.node for each in node.inputs):
                found[producer].append(node)
        return found

    def replace(self, replacements: Mapping[Output, Output]) -> None:
        """Replaces each key of `replacements` with its value, as an input and as a head."""

        def resolve(output: Output) -> Output:
            while output._replace(version=0) in replacements:
                output = replacements[output._replace(version=0)]
            return output

        # A replacement may be a new node, which itself reads a replaced output.
        consumers = Graph([*self.heads, *replacements.values()]).consumers()
        for output in replacements:
            for node in consumers.get(output.node, ()):
                node.inputs = list(map(resolve, node.inputs))
        self.heads = list(map(resolve, self.heads))

    @classmethod
    def _from_document(cls, document: dict[str, Any], is_subgraph: bool) -> Graph:
        nodes: list[Node] = []

        def outputs(entries: list[list[int]]) -> list[Output]:
            return [Output(nodes[at], *rest) for at, *rest in entries]

        for each in document["nodes"]:
            node = Node(each["op"], each["name"], each.get("attrs", {}), outputs(each["inputs"]))
            node.control_deps = [nodes[at] for at in each.get("control_deps", ())]
            node.subgraphs = [cls._from_document(sub, True) for sub in each.get("subgraphs", ())]
            nodes.append(node)
        return cls(outputs(document["heads"]), document.get("attrs", {}), False, is_subgraph)

    def _to_document(self) -> dict[str, Any]:
        places = {node: at for at, node in enumerate(self.nodes())}

        def entries(outputs: list[Output]) -> list[list[int]]:
            return [[places[each.node], each.position, each.version] for each in outputs]

        nodes = [
            {
                "op": node.op,
                "name": node.name,
                "attrs": node.attrs,
                "inputs": entries(node.inputs),
                "control_deps": [places[each] for each in node.control_deps],
                "subgraphs": [each._to_document() for each in node.subgraphs],
            }
            for node in places
        ]
        variables = [at for node, at in places.items() if node.is_variable]
        heads = entries(self.heads)
        return {"nodes": nodes, "arg_nodes": variables, "heads": heads, "attrs": self.attrs}
