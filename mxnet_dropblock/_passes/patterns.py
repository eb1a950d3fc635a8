"""Finds *patterns*: groups of nodes that one fused node can replace, with the same results."""

from __future__ import annotations

import collections
import os
from typing import Any, Collection, NamedTuple

from .._analysis.maps import feature_maps
from .._graph.graph import Graph, Node, Output
from .._runtime.library import WHY_PORTABLE

LEAKY_SLOPE = "0.25"  # MXNet's default slope for a LeakyReLU.


class Term(NamedTuple):
    """An input of a pattern, and the layer that it goes through, if any."""

    data: Output
    layer: Node | None = None


class Pattern(NamedTuple):
    """A group of nodes that computes the sum of one or two terms, perhaps with an activation."""

    nodes: list[Node]  # The last node gives the result.
    terms: list[Term]
    activation: Node | None
    # What the activation is applied to: the data of the term 'lhs' or 'rhs', or else the 'sum'.
    activates: str


def kind_of_activation(node: Node) -> str:
    """Returns the fused operator's name for this activation, or "" if it cannot be fused."""
    function = node.attrs.get("act_type")
    if node.op in ("relu", "_npx_relu") or (node.op, function) == ("Activation", "relu"):
        return "relu"
    # With a negative slope, MXNet's own kernels disagree on the gradient.
    if node.op == "LeakyReLU" and function in (None, "leaky"):
        return "leaky" if float(node.attrs.get("slope", LEAKY_SLOPE)) >= 0 else ""
    # MXNet's clip treats a bound of NaN as no bound, but the fused kernels do not.
    has_bounds = not any("nan" in node.attrs.get(name, "").lower() for name in ("a_min", "a_max"))
    return "clip" if node.op == "clip" and has_bounds else ""


def _is_addition(node: Node) -> bool:
    """Whether a node adds two tensors that are sure to have the same shape.

    A broadcasting addition does not count, because shapes are not known when a graph is fused.
    """
    return node.op in ("elemwise_add", "add_n") and len(node.inputs) == 2


def fewest_added_in_place() -> int:
    """Returns how many gradients a tensor must get before MXNet sums them in place.

    With that many or more, MXNet may ask each backward operator to add to the sum so far.
    """
    return int(os.environ.get("MXNET_EXEC_INPLACE_GRAD_SUM_CAP") or 8)


class Uses:
    """Counts how often a graph reads each tensor. The tensor gets one gradient for each read."""

    def __init__(self, graph: Graph) -> None:
        nodes = graph.nodes()
        first: dict[Any, Node] = {}
        # MXNet may merge nodes that compute the same thing. This maps each to the first of them.
        self._twins: dict[Node, Node] = {}
        for node in nodes:
            key = node.op, frozenset(node.attrs.items()), tuple(map(self.tensor, node.inputs))
            self._twins[node] = (
                first.setdefault(key, node) if node.inputs and not node.schema else node
            )
        used = [*graph.heads, *(each for node in nodes for each in node.inputs)]
        used += [Output(each) for node in nodes for each in node.control_deps]
        self._counts = collections.Counter(map(self.tensor, used))

    def tensor(self, output: Output) -> Output:
        """Returns a key that is equal for all the outputs that MXNet may merge into one tensor."""
        return Output(self._twins[output.node], output.position)

    def count(self, output: Output) -> int:
        return self._counts[self.tensor(output)]

    def are_many(self, output: Output) -> bool:
        """Whether a tensor has so many readers that MXNet may ask one to add to its gradient."""
        return self.count(output) >= fewest_added_in_place()


class _Matcher:
    def __init__(self, graph: Graph, layers: Collection[Node]) -> None:
        self._nodes, self._layers = graph.nodes(), layers
        self._consumers, self._uses = graph.consumers(), Uses(graph)
        self._taken: set[Node] = set()
        self._known_shapes = feature_maps(graph) if WHY_PORTABLE else {}
        self._order = {node: at for at, node in enumerate(self._nodes)}
        self._readers: dict[Output, set[Node]] = collections.defaultdict(set)
        # The nodes that follow each record. A node stands for the layers in its subgraphs too.
        self._nodes_of: dict[Any, set[Node]] = collections.defaultdict(set)
        for node in self._nodes:
            for each in node.inputs:
                self._readers[self._uses.tensor(each)].add(node)
            for part in (node, *(n for each in node.subgraphs for n in each.dropblock_nodes())):
                self._nodes_of[part.record].add(node)

    def patterns(self) -> list[Pattern]:
        """Returns the patterns. Those with an addition are matched first, as they save more."""
        found = []
        for match in (self._around_addition, self._around_layer):
            for node in self._nodes:
                pattern = None if node in self._taken else match(node)
                if pattern and _can_be_one(pattern.nodes):
                    self._taken.update(pattern.nodes)
                    found.append(pattern)
        return found

    def _can_vanish(self, node: Node) -> bool:
        """Whether a pattern can absorb a node: no other pattern has it, and it is read once."""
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
        # The activation may also come before a layer, as it does at the end of a DarkNet branch.
        for side, term in (("rhs", right), ("lhs", left)):
            before = term.layer and self._activation_before(term.layer)
            if before:
                longer = Term(before.inputs[0], term.layer)
                terms = [left, longer] if side == "rhs" else [longer, right]
                if self._can_be_term(terms[1]) and self._can_be_term(terms[0], terms[1].data):
                    return Pattern([before, *nodes], terms, before, side)
        return Pattern(nodes, [left, right], None, "sum")

    def _term_for(self, operand: Output, rhs: Output | None = None) -> Term | None:
        """Returns the term for an operand of an addition, or None if it cannot be fused.

        If a layer produces the operand, the term includes that layer where possible. When the
        operand is the left one, `rhs` is the data of the right term.
        """
        choices = [Term(operand)]
        if operand.node in self._layers and self._can_vanish(operand.node):
            choices.insert(0, Term(operand.node.inputs[0], operand.node))
        return next((term for term in choices if self._can_be_term(term, rhs)), None)

    def _can_be_term(self, term: Term, rhs: Output | None = None) -> bool:
        # Data with many readers is refused. The fused backward node gives two gradients, so it may
        # run early, and add to a gradient that other nodes have yet to read.
        return not self._uses.are_many(term.data) and (not rhs or self._can_run_after(term, rhs))

    def _can_run_after(self, term: Term, rhs: Output) -> bool:
        """Whether the results stay the same if the left term runs after `rhs` is computed.

        Without fusing, MXNet runs the left operand's layer before the nodes of the right operand.
        The fused node runs that layer after them.
        """
        record = term.layer and term.layer.record
        # If the right operand uses the same layer, the layer's two nodes would swap their masks.
        if record and self._any_leads_to(self._nodes_of[record], rhs):
            return False
        # If the right operand reads the same data, that data's gradients would be summed in another
        # order. The sum is sure to round the same way only if there are at most two gradients.
        if self._uses.count(term.data) <= 2:
            return True
        tensor = self._uses.tensor(term.data)
        return tensor != self._uses.tensor(rhs) and not self._any_leads_to(
            self._readers[tensor], rhs
        )

    def _any_leads_to(self, nodes: set[Node], output: Output) -> bool:
        """Whether `output` comes from one of `nodes`, or depends on one of them.

        The search goes back no further than the earliest of `nodes`. That keeps the time for a deep
        graph linear in its size.
        """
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
    """Returns the graph's patterns that contain any of `layers`. No node is in two patterns."""
    return _Matcher(graph, layers).patterns()
