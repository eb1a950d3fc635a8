"""Times PyTorch's peers. speed.py starts this in a process of its own, and talks JSON to it."""

from __future__ import annotations

import functools
import importlib
import json
import sys
from typing import Any, Callable

import torch

from timing import Contestant, Timings, count_buffers, race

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
    return race(contestants, torch.cuda.synchronize if device == "cuda" else lambda: None)


def main() -> None:
    request = json.load(sys.stdin)
    peers, versions = installed_peers()
    device = "cuda" if request["device"] == "gpu" else "cpu"
    timings = [measure(peers, device, work) for work in request["workloads"]]
    json.dump({"versions": versions, "timings": timings}, sys.stdout)


if __name__ == "__main__":
    main()
