"""Times the peers in PyTorch, which are its dropout and the DropBlock of timm and of torchvision.

command.py runs this script in a process of its own. The script reads its workloads as JSON from
standard input, and writes the timings as JSON to standard output.
"""

from __future__ import annotations

import functools
import importlib
import json
import sys
from typing import Any, Callable

import torch

from timing import NETWORK_ROUND_SECONDS, Contestant, Timings, count_buffers, race

Peer = Callable[[Any, float, int], Any]


def installed_peers() -> tuple[dict[str, Peer], dict[str, str]]:
    peers: dict[str, Peer] = {"PyTorch dropout": lambda x, p, _: torch.nn.functional.dropout(x, p)}
    versions = {"PyTorch": torch.__version__}
    for name, module, function in [
        ("timm", "timm.layers", "drop_block_2d"),
        ("torchvision", "torchvision.ops", "drop_block2d"),
    ]:
        try:
            peers[name] = getattr(importlib.import_module(module), function)
        except ImportError:
            continue
        versions[name] = sys.modules[name].__version__
    return peers, versions


def measure(peers: dict[str, Peer], device: str, work: dict[str, Any]) -> Timings:
    first = torch.empty(work["shape"], dtype=getattr(torch, work["dtype"]), device=device)
    count = count_buffers(first.numel() * first.element_size())
    inputs = [torch.rand_like(first).add_(1).requires_grad_() for _ in range(count)]
    heads = [x.detach() for x in inputs[1:] + inputs[:1]]

    def forward(peer: Peer, record: bool = False) -> list[Any]:
        with torch.set_grad_enabled(record):
            return [peer(x, work["options"]["p"], work["options"]["block_size"]) for x in inputs]

    def both(peer: Peer) -> None:
        torch.autograd.grad(forward(peer, record=True), inputs, heads)

    contestants = {}
    for name, peer in peers.items():
        contestants[f"{name} forward"] = Contestant(functools.partial(forward, peer), count)
        contestants[f"{name} both"] = Contestant(functools.partial(both, peer), count)
    return race(contestants, getattr(torch, device).synchronize)


def resnet50_trunk(peer: Peer | None) -> Any:
    """Returns torchvision's ResNet-50 without its dense layer.

    If `peer` is given, it runs in the same places and at the same rates as the layers of
    `add_dropblock(net, recipe="paper", p=0.1)`.
    """
    net = importlib.import_module("torchvision").models.resnet50()

    def forward(unit: Any, p: float, x: Any) -> Any:
        y = peer(unit.relu(unit.bn1(unit.conv1(x))), p, 7)
        y = peer(unit.relu(unit.bn2(unit.conv2(y))), p, 7)
        shortcut = x if unit.downsample is None else unit.downsample(x)
        return unit.relu(peer(unit.bn3(unit.conv3(y)), p, 7) + peer(shortcut, p, 7))

    if peer:
        for stage, p in ((net.layer3, 0.025), (net.layer4, 0.1)):
            for unit in stage:
                unit.forward = functools.partial(forward, unit, p)
    return torch.nn.Sequential(*list(net.children())[:-1])


def measure_resnet50(peers: dict[str, Peer], device: str, work: dict[str, Any]) -> Timings:
    if "torchvision" not in peers:
        return {}
    torch.backends.cudnn.benchmark = True
    where = {"device": device, "dtype": getattr(torch, work["dtype"])}
    x, head = torch.rand(work["shape"], **where), torch.ones(work["shape"][0], 2048, 1, 1, **where)

    def step(peer: Peer | None, prepare: Callable[[Any], Any]) -> Contestant:
        net = prepare(resnet50_trunk(peer).to(**where))
        return Contestant(lambda: torch.autograd.grad(net(x), list(net.parameters()), head), 1)

    chosen = {"PyTorch": None, **{name: peers[name] for name in peers if "dropout" not in name}}
    contestants = {f"{name} training": step(peer, lambda net: net) for name, peer in chosen.items()}
    if device == "cuda":  # Compiling for a CPU takes minutes, so it is left out.
        # Without a reset, PyTorch would stop compiling after a few nets with the same code, and
        # would run the later nets eagerly.
        torch.compiler.reset()
        whole = functools.partial(torch.compile, fullgraph=True)
        for name, peer in chosen.items():
            contestants[f"compiled {name} training"] = step(peer, whole)
    return race(
        contestants, getattr(torch, device).synchronize, NETWORK_ROUND_SECONDS, work["rounds"]
    )


def main() -> None:
    request = json.load(sys.stdin)
    peers, versions = installed_peers()
    device = "cuda" if request["device"] == "gpu" else "cpu"
    timings = [
        (measure_resnet50 if work["group"] == "network" else measure)(peers, device, work)
        for work in request["workloads"]
    ]
    json.dump({"versions": versions, "timings": timings}, sys.stdout)


if __name__ == "__main__":
    main()
