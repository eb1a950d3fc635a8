"""Finds the heads of a net that predicts in rounds, as OpenPose does.

Each round reads the predictions of the round before it, usually beside the backbone's features.
Because convolutions follow the earlier heads, those heads look like a part of the backbone.
"""

from __future__ import annotations

from .._graph.graph import Node
from .activations import is_gate
from .anatomy import Anatomy
from .maps import (
    downstream,
    feeding_weights,
    is_concatenation,
    is_convolution,
    kernel_cells,
    numbers,
    producers,
    upstream,
)


def _scores_in(node: Node) -> Node:
    """Returns the input of a sigmoid or a softmax, and any other node as it is."""
    while node.inputs and (is_gate(node) or "softmax" in node.op.lower()):
        node = node.inputs[0].node
    return node


def refined_predictions(anatomy: Anatomy) -> list[Node]:
    """Returns the convolutions that give a prediction which a later convolution reads.

    A prediction has no activation other than a sigmoid or a softmax. It is an output of the net, or
    leads straight to an output such as a loss. A net may return only its last round. An earlier
    round's prediction is then recognised as a 1x1 convolution that has as many channels as the last
    round's, and is concatenated with other maps.
    """
    maps, hidden = anatomy.maps, feeding_weights(anatomy.maps)
    activated = {of.node for end, of in anatomy.activations.items() if not is_gate(end)}

    def convolutions_giving(nodes: list[Node]) -> set[Node]:
        return set(filter(is_convolution, map(_scores_in, nodes))) - activated

    # A map that is added to another or multiplied with one is a feature, even at the net's end.
    ends = upstream([node for node in anatomy.outputs if node in maps], maps) - hidden
    readers = (node for node in ends if is_concatenation(node) or len(producers(node, maps)) == 1)
    leaving = [each for node in readers for each in producers(node, maps)]
    returned = convolutions_giving([*anatomy.outputs, *leaving])
    widths = [numbers(node, "num_filter") for node in returned]
    joined = convolutions_giving(
        [each for node in filter(is_concatenation, maps) for each in producers(node, maps)]
    )
    alike = {n for n in joined if kernel_cells(n) == 1 and numbers(n, "num_filter") in widths}
    predictions = (returned | alike) & hidden
    return [node for node in maps if node in predictions and not maps[node].is_point]


def before_rounds(anatomy: Anatomy, members: list[Node]) -> list[Node]:
    """Returns the members (units' additions, or activations) that lie in no round's head.

    A round counts as an encoder, and keeps its members, if it reduces the map below the resolution
    of its predictions. Each hourglass in a stack of hourglasses is such a round.
    """
    maps = anatomy.maps
    lowest = max((maps[node].reduction for node in members), default=0)
    refined = [node for node in refined_predictions(anatomy) if maps[node].reduction >= lowest]
    if not refined:
        return members
    later = downstream((each for node in refined for each in anatomy.consumers[node]), maps)
    first = [node for node in refined if node not in later]
    read = {each for node in later if node in maps for each in producers(node, maps)}
    backbone = upstream(list(read - later - set(first)), maps)
    if not any(maps[node].reduction == lowest for node in backbone.intersection(members)):
        # The later rounds read none of the coarsest features. So the backbone is taken to be what
        # all the first round's predictions have in common.
        backbone = set.intersection(*(upstream([node], maps) for node in first))
    return [node for node in members if node in backbone]
