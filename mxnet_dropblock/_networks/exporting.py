"""Exports a trained network for use without this package, in plain MXNet or through ONNX."""

from __future__ import annotations

import os
import tempfile
from typing import Any

import mxnet as mx

from .._passes.stripping import strip_dropblock
from .._runtime import checks


def _needed_by(symbol: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    names = set(symbol.list_inputs())
    return {key: array for key, array in parameters.items() if key.split(":", 1)[-1] in names}


def export_without_dropblock(
    net: Any, path: str | os.PathLike[str], epoch: int = 0
) -> tuple[str, str]:
    """Export a network without its DropBlock layers, so that the files load without this package.

    The files are named as by ``net.export(path, epoch)``. The network must have been hybridized and
    run, and it is not changed. A layer in ``'always'`` mode also drops in prediction and cannot be
    left out, so with such a layer the function raises ``ValueError`` and writes nothing.

    Returns
    -------
    tuple of str
        The names of the symbol file and of the parameter file.
    """
    checks.instance("net", net, mx.gluon.HybridBlock, "a gluon.HybridBlock")
    prefix, epoch = os.fspath(path), checks.integer("epoch", epoch)
    if not os.path.isdir(os.path.dirname(prefix) or "."):
        raise checks.refusal("path", "in a folder that exists", prefix)
    # If an imported net has not run yet, net.export would leave out its parameters.
    if not net._cached_op_args:
        raise RuntimeError("net must be hybridized and run once before it is exported")
    with tempfile.TemporaryDirectory() as folder:
        net.export(f"{folder}/net")
        symbol = strip_dropblock(mx.sym.load(f"{folder}/net-symbol.json"))
        parameters = _needed_by(symbol, dict(mx.nd.load(f"{folder}/net-0000.params")))
    files = f"{prefix}-symbol.json", f"{prefix}-{epoch:04d}.params"
    symbol.save(files[0])
    mx.nd.save(files[1], parameters)
    return files
