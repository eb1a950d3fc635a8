"""One run of the accuracy study: a pre-activation ResNet-56, its training step, its checkpoints."""

from __future__ import annotations

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Iterable

from mxnet_dropblock import LinearSchedule, add_dropblock, load_state, save_state

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

BATCH_SIZE = 128
# All stand in the same places, and rise to their rates over the whole run.
METHODS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "Dropout": {"p": 0.2, "block_size": 1, "normalize": "expected"},
    "SpatialDropout": {"p": 0.09, "axes": (2, 3), "normalize": "expected"},
    "DropBlock": {"p": 0.09, "block_size": 6, "calibrate": False},
}


def convolution(width: int, size: int = 3, stride: int = 1) -> nn.Conv2D:
    return nn.Conv2D(width, size, stride, size // 2, use_bias=False)


class Unit(nn.HybridBlock):
    """Unlike the model zoo's unit, its projection takes the input as it comes."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.HybridSequential()
        for each in (convolution(width, 3, stride), convolution(width)):
            self.branch.add(nn.BatchNorm(), nn.Activation("relu"), each)
        self.projection = convolution(width, 1, stride) if stride > 1 else None

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self.branch(x) + (x if self.projection is None else self.projection(x))


def resnet(depth: int, classes: int) -> nn.HybridSequential:
    """Its blocks 1 to 3 are the stages."""
    net = nn.HybridSequential()
    net.add(convolution(16))
    for width, stride in ((16, 1), (32, 2), (64, 2)):
        stage = nn.HybridSequential()
        stage.add(Unit(width, stride), *(Unit(width, 1) for _ in range((depth - 2) // 6 - 1)))
        net.add(stage)
    classifier = nn.Dense(classes, weight_initializer=mx.init.Uniform(64**-0.5))
    net.add(nn.BatchNorm(), nn.Activation("relu"), nn.GlobalAvgPool2D(), classifier)
    return net


def views(flat: Any, parameters: list[Any]) -> list[Any]:
    """Cut an array into one of each parameter's shape."""
    ends = np.cumsum([0, *(each.data().size for each in parameters)]).tolist()
    return [flat[a:b].reshape(each.shape) for a, b, each in zip(ends, ends[1:], parameters)]


class Run:
    """A net and its optimizer. Runs with one seed begin with the same weights.

    So small a net leaves a GPU idle between calls. So all weights lie in one array, which one call
    updates, and each run has a thread, so that runs can overlap.
    """

    def __init__(
        self, method: str, seed: int, protocol: dict[str, int], output: Path, ctx: mx.Context
    ) -> None:
        self.method, self.seed, self.protocol = method, seed, protocol
        self.folder = output / f"{method}-{seed}"
        self.accuracies: list[float] = []  # on the test images, after each epoch

        self.net = resnet(protocol["depth"], protocol["classes"])
        mx.random.seed(seed)
        self.net.initialize(mx.init.Xavier("gaussian", "out", 2), ctx)
        self.net(mx.nd.zeros((1, 3, 32, 32), ctx))
        self.schedule = LinearSchedule(protocol["epochs"] * protocol["steps"])
        if METHODS[method]:
            places = [unit.branch[index] for unit in self.net[3] for index in (2, 5)]
            options = {**METHODS[method], "schedule": self.schedule, "seed": seed}
            add_dropblock(self.net, after=places, **options)
        self.net.hybridize()

        self.trained = [p for p in self.net.collect_params().values() if p.grad_req != "null"]
        self.weights = mx.nd.zeros(sum(each.data().size for each in self.trained), ctx)
        self.gradients, self.momenta = map(mx.nd.zeros_like, [self.weights] * 2)
        self.views = views(self.weights, self.trained)
        mx.autograd.mark_variables(self.views, views(self.gradients, self.trained))
        # A graph must not outlive the thread that ran it, whose workspace it holds.
        self.local = threading.local()
        self.thread = ThreadPoolExecutor(1, initializer=self._make_graph)

    def _make_graph(self) -> None:
        """Of all but the classifier."""
        symbol = mx.sym.var("data")
        for block in list(self.net)[:-1]:
            symbol = block(symbol)
        arrays = {name: each.data() for name, each in self.net.collect_params().items()}
        arrays.update({each.name: view for each, view in zip(self.trained, self.views)})
        self.inputs = [arrays[name] for name in symbol.list_inputs() if name != "data"]
        self.data_index = symbol.list_inputs().index("data")
        others = [i for i in range(len(self.inputs) + 1) if i != self.data_index]
        flags = {"data_indices": [self.data_index], "param_indices": others}
        flags.update(static_alloc=True, static_shape=True)
        self.local.graph = mx.nd.CachedOp(symbol, list(flags.items()))

    def step(self, x: Any, labels: Any, learning_rate: float) -> None:
        x, labels = x.detach(), labels.detach()  # recording marks them, and other runs share them
        before, after = self.inputs[: self.data_index], self.inputs[self.data_index :]
        with mx.autograd.record():
            features = self.local.graph(*before, x, *after)
            scores = mx.nd.FullyConnected(
                features, *self.views[-2:], num_hidden=self.protocol["classes"]
            )
            loss = mx.nd.SoftmaxOutput(scores, labels, normalization="batch")
        loss.backward()
        arrays = self.weights, self.gradients, self.momenta
        mx.nd.sgd_mom_update(*arrays, lr=learning_rate, momentum=0.9, wd=5e-4, out=self.weights)
        self.schedule.step()

    def train_epoch(self, steps: Iterable[tuple[Any, Any, float]]) -> None:
        """Call it in the run's thread. Between epochs, the net holds the weights."""
        for each, view in zip(self.trained, self.views):
            each.data().copyto(view)
        for arguments in steps:
            self.step(*arguments)
        for each, view in zip(self.trained, self.views):
            view.copyto(each.data())

    def results(self) -> dict[str, Any]:
        fields = ("method", "seed", "protocol", "accuracies")
        return {name: getattr(self, name) for name in fields}

    def checkpoints(self) -> list[Path]:
        """The newest comes last."""
        return sorted(self.folder.glob("epoch-*"), key=lambda path: int(path.name[6:]))

    def save(self) -> None:
        """A checkpoint gets its name only once it is whole."""
        partial, earlier = self.folder / "partial", self.checkpoints()
        partial.mkdir(parents=True, exist_ok=True)
        self.net.save_parameters(str(partial / "net.params"))
        mx.nd.save(str(partial / "momenta.params"), self.momenta)
        save_state(self.net, partial / "dropblock.json")
        (partial / "results.json").write_text(json.dumps(self.results()))
        partial.rename(self.folder / f"epoch-{len(self.accuracies)}")
        for path in earlier:
            shutil.rmtree(path)

    def resume(self) -> None:
        """From the newest checkpoint, if there is one."""
        for path in self.checkpoints()[-1:]:
            saved = json.loads((path / "results.json").read_text())
            if saved["protocol"] != self.protocol:
                raise ValueError(
                    f"{path} was trained with {saved['protocol']}, not {self.protocol}: "
                    "give another --output"
                )
            self.accuracies = saved["accuracies"]
            self.net.load_parameters(str(path / "net.params"))
            mx.nd.load(str(path / "momenta.params"))[0].copyto(self.momenta)
            load_state(self.net, path / "dropblock.json")
