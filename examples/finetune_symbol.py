"""Fine-tune a model that exists only as a symbol file and a parameter file, with DropBlock.

The model gets a new classifier, is trained by Module.fit, and is saved for plain MXNet.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from mxnet_dropblock import (
    AdaptiveSchedule,
    ScheduleHandler,
    describe_dropblock,
    insert_dropblock,
    strip_dropblock,
)

import mxnet as mx
import numpy as np
from tqdm import tqdm

import images
from common import add_device_option, hold_out, new_file, positive, to_input

BATCH_SIZE = 32
HEAD = "finetuned_classifier"


def features_of(symbol: Any, name: str | None) -> Any:
    """Return the output of the node called `name`, which the new classifier will read.

    Without a name, return the input of the last FullyConnected or Convolution node.
    """
    nodes = json.loads(symbol.tojson())["nodes"]
    learned = [node for node in nodes if node["op"] in ("FullyConnected", "Convolution")]
    name = name or (learned and nodes[learned[-1]["inputs"][0][0]]["name"])
    outputs = [each for each in symbol.get_internals() if each.name == name]
    if not outputs:
        raise ValueError(f"--features must name a node of the symbol, got {name!r}")
    return outputs[-1]


def batches(split: images.Split, shape: list[int], name: str, shuffle: bool) -> Any:
    """Return an iterator over batches of the images, stretched to the model's input `shape`.

    `shape` holds the channels, the height and the width. `name` is the name of the model's input.
    """
    pixels = split.images
    for axis, size in enumerate(shape, 1):
        pixels = pixels.take(np.arange(size) * pixels.shape[axis] // size, axis)
    data = {name: to_input(pixels, mx.cpu())}
    return mx.io.NDArrayIter(data, split.labels.astype("float32"), BATCH_SIZE, shuffle)


def weights_for(symbol: Any, file: str, data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the weights and the auxiliary states for `symbol`.

    The new classifier gets random weights, and everything else comes from `file`.
    """
    stored = {key.split(":")[-1]: array for key, array in dict(mx.nd.load(file)).items()}
    inputs = dict(each[:2] for each in data.provide_data + data.provide_label)
    weight_shapes, _, state_shapes = symbol.infer_shape(**inputs)
    weights = dict(zip(symbol.list_arguments(), weight_shapes))
    states = dict(zip(symbol.list_auxiliary_states(), state_shapes))
    for name, shape in {**weights, **states}.items():
        if name.startswith(HEAD):
            stored[name] = mx.nd.random.normal(0, 0.01, shape)
        elif name not in inputs and (name not in stored or stored[name].shape != shape):
            raise ValueError(f"{file} holds no {name} of shape {shape}")
    return {n: stored[n] for n in weights if n not in inputs}, {n: stored[n] for n in states}


def save(module: Any, prefix: Path, epoch: int) -> None:
    """Save the model without its DropBlock nodes, so that plain MXNet can load it.

    The files are written to a temporary folder first, so that a failed save cannot damage the
    files of an earlier run.
    """
    with tempfile.TemporaryDirectory(dir=prefix.parent) as folder:
        symbol = strip_dropblock(module.symbol)
        mx.model.save_checkpoint(f"{folder}/{prefix.name}", epoch, symbol, *module.get_params())
        # Read the files back, because MXNet may report no error when the disk is full.
        mx.model.load_checkpoint(f"{folder}/{prefix.name}", epoch)
        for path in sorted(Path(folder).iterdir()):
            print(f"saved {path.replace(prefix.parent / path.name)}")


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("symbol", help="the symbol file, such as model-symbol.json")
    parser.add_argument("parameters", help="the parameter file, such as model-0000.params")
    parser.add_argument(
        "--shape", type=positive, nargs=3, default=[3, 224, 224], metavar=("C", "H", "W")
    )
    parser.add_argument("--features", help="the node that the new classifier reads")
    parser.add_argument("--after", nargs="+", help="names or patterns of nodes to drop after")
    parser.add_argument("--data", default="digits", help=images.SOURCES)
    parser.add_argument(
        "--images", type=positive, default=2000, help="the most images to use from each split"
    )
    parser.add_argument("--epochs", type=positive, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument(
        "--output", type=new_file, default="finetuned", help="the prefix of the saved files"
    )
    add_device_option(parser)
    return parser, parser.parse_args()


def main() -> None:
    parser, args = parse_arguments()
    mx.random.seed(0)
    np.random.seed(0)
    try:
        own, test = (
            images.Split(pixels[: args.images], labels[: args.images])
            for pixels, labels in images.load(args.data)
        )
        splits, classes = [*hold_out(own), test], int(own.labels.max()) + 1

        features = features_of(mx.sym.load(args.symbol), args.features)
        scores = mx.sym.FullyConnected(features, num_hidden=classes, name=HEAD)
        symbol = mx.sym.SoftmaxOutput(scores, name="softmax")
        schedule = AdaptiveSchedule()
        symbol = insert_dropblock(symbol, schedule=schedule, after=args.after)

        name = symbol.list_arguments()[0]
        training, validation, test = (
            batches(each, args.shape, name, each is splits[0]) for each in splits
        )
        weights, states = weights_for(symbol, args.parameters, training)
    except (images.DataError, ValueError, RuntimeError) as error:  # MXNetError is a RuntimeError
        parser.error(str(error))

    module, handler = mx.mod.Module(symbol, [name], context=args.device), ScheduleHandler(schedule)
    steps = args.epochs * -(-len(splits[0].labels) // BATCH_SIZE)
    with tqdm(total=steps, desc=f"training on {args.device}", unit="batch", disable=None) as bar:
        module.fit(
            training,
            validation,
            num_epoch=args.epochs,
            arg_params=weights,
            aux_params=states,
            optimizer="adam",
            optimizer_params={"learning_rate": args.learning_rate},
            batch_end_callback=[handler, lambda _: bar.update()],
            eval_end_callback=handler.eval_end,
        )
    print(describe_dropblock(module))
    guesses = module.predict(test).asnumpy().argmax(1)
    print(f"test accuracy: {np.mean(guesses == splits[2].labels):.2%} on {len(guesses)} images")
    save(module, args.output, args.epochs)


if __name__ == "__main__":
    main()
