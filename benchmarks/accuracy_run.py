"""One run of the accuracy study: a pre-activation ResNet-56, its training step, its checkpoints."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

from mxnet_dropblock import LinearSchedule, add_dropblock, load_state, save_state

import mxnet as mx
from mxnet.gluon import nn

BATCH_SIZE = 128
# All stand in the same places, and rise to their rates over the whole run.
METHODS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "Dropout": {"p": 0.2, "block_size": 1, "normalize": "expected"},
    "SpatialDropout": {"p": 0.09, "axes": (2, 3), "normalize": "expected"},
    "DropBlock": {"p": 0.09, "block_size": 6, "calibrate": False},
}
_MOST_WEIGHTS = 60  # that one call of multi_sgd_mom_update takes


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


class Run:
    """A net and its optimizer. Runs with one seed begin with the same weights.

    A step uses an executor and three calls of the optimizer, where Gluon's would take several
    milliseconds of Python. So one thread can keep many runs going on a GPU.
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
        self.net.hybridize(static_alloc=True, static_shape=True)

        parameters = self.net.collect_params()
        arrays = {name: each.data() for name, each in parameters.items()}
        gradients = {k: each.grad() for k, each in parameters.items() if each.grad_req != "null"}
        self.momenta = list(map(mx.nd.zeros_like, gradients.values()))
        self.updated = list(zip(map(arrays.get, gradients), gradients.values(), self.momenta))
        arrays["data"] = mx.nd.empty((BATCH_SIZE, 3, 32, 32), ctx)
        arrays["label"] = mx.nd.empty((BATCH_SIZE,), ctx)
        loss = mx.sym.SoftmaxOutput(self.net(mx.sym.var("data")), mx.sym.var("label"))
        self.executor = loss.bind(ctx, arrays, gradients, aux_states=arrays)

    def step(self, x: Any, labels: Any, learning_rate: float) -> None:
        self.executor.forward(is_train=True, data=x, label=labels)
        self.executor.backward()
        for first in range(0, len(self.updated), _MOST_WEIGHTS):
            group = self.updated[first : first + _MOST_WEIGHTS]
            mx.nd.multi_sgd_mom_update(
                *(array for arrays in group for array in arrays),
                out=[arrays[0] for arrays in group],
                num_weights=len(group),
                lrs=(learning_rate,) * len(group),
                wds=(5e-4,) * len(group),
                momentum=0.9,
                rescale_grad=1 / BATCH_SIZE,
            )
        self.schedule.step()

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
            for array, momentum in zip(mx.nd.load(str(path / "momenta.params")), self.momenta):
                array.copyto(momentum)
            load_state(self.net, path / "dropblock.json")
