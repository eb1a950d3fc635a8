"""The examples, run as a user runs them."""

import json
import os
import re

import mxnet as mx
import pytest

from support.helpers import ROOT, gluoncv_module, run_main
from support.nets import small_resnet

pytestmark = pytest.mark.filterwarnings("error:.*AdaptiveSchedule")


def train(folder, *arguments):
    """The test accuracy, and each epoch's errors and rate."""
    picture = folder.parent / "blocks.png"
    options = "--picture", picture, "--checkpoint", folder, *arguments
    process = run_main(ROOT / "examples/train.py", *options)
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert "\r" not in process.stderr + process.stdout  # there is no terminal to draw a bar on
    (history,) = folder.glob("epoch-*/history.json")
    accuracy = float(re.search(r"test accuracy: ([\d.]+)%", process.stdout).group(1))
    return accuracy, json.loads(history.read_text())


@pytest.mark.one_path
def test_learns_the_digits_at_a_rate_of_its_own_and_resumes(ctx, tmp_path):
    options = "--epochs", 9, "--device", ctx.device_type
    accuracy, history = train(tmp_path / "unbroken", *options)
    assert accuracy > 94 and history[0][2] == 0 < max(rate for *_, rate in history)
    assert len(train(tmp_path / "broken", *options, "--stop-after", 6)[1]) == 6
    resumed = train(tmp_path / "broken", *options)
    assert resumed[0] == pytest.approx(accuracy, abs=2) and len(resumed[1]) == 9
    if ctx.device_type == "cpu":  # cuDNN's convolutions do not repeat exactly
        assert resumed == (accuracy, history)


@pytest.mark.one_path
def test_a_failed_save_loses_nothing_and_more_epochs_learn(tmp_path, monkeypatch):
    def weights():
        (file,) = tmp_path.glob("run/epoch-*/net.params")
        return mx.nd.load(str(file))["6.weight"]

    def fail(*_):
        raise OSError("No space left on device")

    folder = tmp_path / "run"
    train(folder, "--epochs", 1, "--device", "cpu")
    before = weights()
    (folder / "epoch-1-best").mkdir()  # A user's own folder is neither read nor deleted.
    with monkeypatch.context() as patch, pytest.raises((OSError, AssertionError), match="No space"):
        patch.setattr(os, "fsync", fail)
        train(folder, "--epochs", 2, "--device", "cpu")
    assert (weights() == before).min() == 1
    assert len(train(folder, "--epochs", 2, "--device", "cpu")[1]) == 2
    assert (weights() - before).abs().max() > 1e-3 and (folder / "epoch-1-best").exists()


@pytest.mark.one_path
def test_segmentation_on_several_sizes(ctx):
    steps = 150 if ctx.device_type == "cpu" else 250  # a GPU's runs vary, so they need a margin
    command = ROOT / "examples/segmentation.py", "--steps", steps, "--device", ctx.device_type
    results = re.findall(
        r"(\d+x\d+): .* pixels, ([\d.]+)% of the digits", run_main(*command).stdout
    )
    assert [size for size, _ in results] == ["24x24", "24x40", "36x28", "44x52"]
    assert float(results[0][1]) > 20  # chance is 10, and a net that sees no digit scores 0


@pytest.mark.one_path
def test_uncertainty_rises_as_digits_turn(ctx, tmp_path):
    picture = tmp_path / "plot.png"
    options = "--epochs", 6, "--repeats", 10, "--device", ctx.device_type, "--picture", picture
    printed = run_main(ROOT / "examples/uncertainty.py", *options).stdout
    bits = {int(a): float(b) for a, b in re.findall(r"by (\d+) degrees: ([\d.]+)", printed)}
    assert 0 < bits[0] < bits[45] and picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.one_path
def test_fine_tuning_a_symbol_file(ctx, tmp_path):
    net, prefix = small_resnet(2, "BasicBlock"), str(tmp_path / "net")
    net.initialize(mx.init.Xavier())
    net.hybridize()
    net(mx.nd.ones((1, 3, 12, 12)))
    net.export(prefix)

    def run(*options):
        files = f"{prefix}-symbol.json", f"{prefix}-0000.params", "--output", tmp_path / "tuned"
        command = ROOT / "examples/finetune_symbol.py", *files, "--device", ctx.device_type
        return run_main(*command, "--epochs", 3, "--learning-rate", 0.01, *options).stdout

    printed = run("--shape", 3, 12, 12)
    assert printed.count("_dropblock ") == 8
    assert float(re.search(r"test accuracy: ([\d.]+)%", printed).group(1)) > 60
    assert "Dropblock" not in (tmp_path / "tuned-symbol.json").read_text()
    with pytest.raises(AssertionError, match=r"error: .*params holds no \w+ of shape \(1,\)"):
        run("--shape", 1, 12, 12)


@pytest.mark.slow
@pytest.mark.one_path
def test_a_detector_learns_with_layers_in_its_backbone_and_neck():
    gluoncv_module("model_zoo")
    printed = run_main(ROOT / "examples/detection.py", "--steps", 120, "--device", "cpu").stdout
    assert printed.count("_dropblock ") == 6 and printed.count("_expand_") == 2
    assert float(re.search(r"found ([\d.]+)%", printed).group(1)) > 30  # chance is below 10
