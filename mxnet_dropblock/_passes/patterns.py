"""Finds the groups of nodes that can run as one, with the same results."""

from __future__ import annotations

import collections
import os
from typing import Any, Collection, NamedTuple

from .._analysis.maps import feature_maps
from .._graph.graph import Graph, Node, Output
from .._runtime.library import WHY_PORTABLE

LEAKY_SLOPE = "0.25"  # MXNet's default


class Term(NamedTuple):
    """An input of a pattern, and the layer that it goes through, if any."""

    data: Output
    layer: Node | None = None


class Pattern(NamedTuple):
    """The sum of one or two terms, and perhaps an activation."""

    nodes: list[Node]  # the last one gives the result
    terms: list[Term]
    activation: Node | None
    activates: str  # what that takes: 'lhs' or 'rhs', a term's data, or else the 'sum'


def kind_of_activation(node: Node) -> str:
    """As the fused operator calls it, or empty if that does not have it."""
    function = node.attrs.get("act_type")
    if node.op in ("relu", "_npx_relu") or (node.op, function) == ("Activation", "relu"):
        return "relu"
    # With a negative slope, MXNet's own kernels disagree on the gradient.
    if node.op == "LeakyReLU" and function in (None, "leaky"):
        return "leaky" if float(node.attrs.get("slope", LEAKY_SLOPE)) >= 0 else ""
    # MXNet reads a bound of NaN as no bound, which the fused kernels do not.
    has_bounds = not any("nan" in node.attrs.get(name, "").lower() for name in ("a_min", "a_max"))
    return "clip" if node.op == "clip" and has_bounds else ""


def _is_addition(node: Node) -> bool:
    """Of equal shapes. Whether a broadcasting one has those is not known yet."""
    return node.op in ("elemwise_add", "add_n") and len(node.inputs) == 2


def fewest_added_in_place() -> int:
    """From so many gradients of one tensor on, MXNet adds each to the sum so far."""
    return int(os.environ.get("MXNET_EXEC_INPLACE_GRAD_SUM_CAP") or 8)


class Uses:
    """How often a graph reads each tensor, which is how many gradients that gets."""

    def __init__(self, graph: Graph) -> None:
        nodes = graph.nodes()
        first: dict[Any, Node] = {}
        self._twins: dict[Node, Node] = {}  # MXNet may merge nodes that compute the same
        for node in nodes:
            key = node.op, frozenset(node.attrs.items()), tuple(map(self.tensor, node.inputs))
            self._twins[node] = (
                first.setdefault(key, node) if node.inputs and not node.schema else node
            )
        used = [*graph.heads, *(each for node in nodes for each in node.inputs)]
        used += [Output(each) for node in nodes for each in node.control_deps]
        self._counts = collections.Counter(map(self.tensor, used))

    def tensor(self, output: Output) -> Output:
        """The same for all outputs that may become one."""
        return Output(self._twins[output.node], output.position)

    def count(self, output: Output) -> int:
        return self._counts[self.tensor(output)]

    def are_many(self, output: Output) -> bool:
        """Whether MXNet may ask a consumer to add to the gradient of the others."""
        return self.count(output) >= fewest_added_in_place()


class _Matcher:
    def __init__(self, graph: Graph, layers: Collection[Node]) -> None:
        self._nodes, self._layers = graph.nodes(), layers
        self._consumers, self._uses = graph.consumers(), Uses(graph)
        self._taken: set[Node] = set()
        self._known_shapes = feature_maps(graph) if WHY_PORTABLE else {}
        self._order = {node: at for at, node in enumerate(self._nodes)}
        self._readers: dict[Output, set[Node]] = collections.defaultdict(set)
        self._nodes_of: dict[Any, set[Node]] = collections.defaultdict(set)  # by record
        for node in self._nodes:
            for each in node.inputs:
                self._readers[self._uses.tensor(each)].add(node)
            for part in (node, *(n for each in node.subgraphs for n in each.dropblock_nodes())):
                self._nodes_of[part.record].add(node)

    def patterns(self) -> list[Pattern]:
        """Additions come first, as they save more."""
        found = []
        for match in (self._around_addition, self._around_layer):
            for node in self._nodes:
                pattern = None if node in self._taken else match(node)
                if pattern and _can_be_one(pattern.nodes):
                    self._taken.update(pattern.nodes)
                    found.append(pattern)
        return found

    def _can_vanish(self, node: Node) -> bool:
        """Whether its output is needed in just one place."""
        return node not in self._taken and self._uses.count(Output(node)) == 1

    def _is_free_activation(self, node: Node) -> bool:
        return bool(kind_of_activation(node)) and node not in self._taken

    def _activation_behind(self, node: Node) -> Node | None:
        consumers = self._consumers[node] if self._can_vanish(node) else []
        return next(filter(self._is_free_activation, consumers), None)

    def _activation_before(self, layer: Node) -> Node | None:
        node = layer.inputs[0].node
        return node if self._is_free_activation(node) and self._can_vanish(node) else None

    def _around_layer(self, layer: Node) -> Pattern | None:
        if layer not in self._layers:
            return None
        if before := self._activation_before(layer):
            return Pattern([before, layer], [Term(before.inputs[0], layer)], before, "lhs")
        if behind := self._activation_behind(layer):
            return Pattern([layer, behind], [Term(layer.inputs[0], layer)], behind, "sum")
        return None

    def _around_addition(self, addition: Node) -> Pattern | None:
        if not _is_addition(addition):
            return None
        lhs, rhs = addition.inputs
        # The portable form cannot infer the shape of one operand, such as a bias, from the other's.
        if (lhs.node in self._known_shapes) != (rhs.node in self._known_shapes):
            return None
        right = self._term_for(rhs)
        left = right and self._term_for(lhs, right.data)
        if not left or not right or not (left.layer or right.layer):
            return None
        nodes = [*filter(None, (left.layer, right.layer)), addition]
        if behind := self._activation_behind(addition):
            return Pattern([*nodes, behind], [left, right], behind, "sum")
        # A DarkNet unit's branch ends in its activation.
        for side, term in (("rhs", right), ("lhs", left)):
            before = term.layer and self._activation_before(term.layer)
            if before:
                longer = Term(before.inputs[0], term.layer)
                terms = [left, longer] if side == "rhs" else [longer, right]
                if self._can_be_term(terms[1]) and self._can_be_term(terms[0], terms[1].data):
                    return Pattern([before, *nodes], terms, before, side)
        return Pattern(nodes, [left, right], None, "sum")

    def _term_for(self, operand: Output, rhs: Output | None = None) -> Term | None:
        """With its layer if it can be. For the left operand, `rhs` is the right term's data."""
        choices = [Term(operand)]
        if operand.node in self._layers and self._can_vanish(operand.node):
            choices.insert(0, Term(operand.node.inputs[0], operand.node))
        return next((term for term in choices if self._can_be_term(term, rhs)), None)

    def _can_be_term(self, term: Term, rhs: Output | None = None) -> bool:
        # A node with two gradients may run early, and add to one that others have yet to read.
        return not self._uses.are_many(term.data) and (not rhs or self._can_run_after(term, rhs))

    def _can_run_after(self, term: Term, rhs: Output) -> bool:
        """MXNet runs a left operand's layer before the right operand's nodes, and we after them."""
        record = term.layer and term.layer.record
        # A layer that has two nodes would swap their masks.
        if record and self._any_leads_to(self._nodes_of[record], rhs):
            return False
        # A tensor's gradients would be summed in another order, which rounds alike only for two.
        if self._uses.count(term.data) <= 2:
            return True
        tensor = self._uses.tensor(term.data)
        return tensor != self._uses.tensor(rhs) and not self._any_leads_to(
            self._readers[tensor], rhs
        )

    def _any_leads_to(self, nodes: set[Node], output: Output) -> bool:
        """Looks back no further than the first of them, which keeps a deep graph's time linear."""
        first, seen, pending = min(map(self._order.__getitem__, nodes)), set(), [output.node]
        while pending:
            node = pending.pop()
            if node not in seen and self._order[node] >= first:
                seen.add(node)
                pending += [*(each.node for each in node.inputs), *node.control_deps]
        return not seen.isdisjoint(nodes)


def _can_be_one(nodes: list[Node]) -> bool:
    groups = {node.attrs.get("__ctx_group__") for node in nodes}
    return len(groups) == 1 and not any(node.control_deps for node in nodes)


def find_patterns(graph: Graph, layers: Collection[Node]) -> list[Pattern]:
    """Those that hold some of `layers`. No node is in two."""
    return _Matcher(graph, layers).patterns()
