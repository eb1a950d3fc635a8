"""The commands plan and strip."""

from mxnet_dropblock import insert_dropblock
from mxnet_dropblock.__main__ import main

import mxnet as mx
import pytest

from support.helpers import gluoncv_module, run_main
from support.nets import small_resnet


def run(*words):
    return run_main("mxnet_dropblock", *words).stdout


def table(*words):
    return [row.split() for row in run("plan", *words).splitlines()[1:]]


@pytest.fixture
def plain():
    return small_resnet(2, "BasicBlock")(mx.sym.var("data"))


def test_the_plan_for_a_net_of_the_zoo():
    assert table("resnet50_v1", "--shape", "3,224,224", "--recipe", "paper") == [
        ["1", "56x56", "3", "0", "0"],
        ["2", "28x28", "4", "0", "0"],
        ["3", "14x14", "6", "6", "24", "7x7", "0.025"],
        ["4", "7x7", "3", "3", "12", "7x7(whole)", "0.1"],
    ]


def test_the_plan_for_a_file(plain, tmp_path):
    plain.save(str(tmp_path / "net.json"))
    assert table(tmp_path / "net.json", "--shape", "3,32,16", "--recipe", "stochastic-depth") == [
        ["1", "32x16", "1", "1", "1", "sample", "0"],
        ["2", "16x8", "2", "2", "2", "sample", "0.025", "to", "0.05"],
        ["3", "8x4", "2", "2", "2", "sample", "0.075", "to", "0.1"],
    ]


@pytest.mark.one_path
def test_the_plan_for_nets_of_gluoncv():
    gluoncv_module("model_zoo")
    rows = table("yolo3_darknet53_voc", "--shape", "3,416,416", "--recipe", "neck")
    assert [(row[1], row[5]) for row in rows] == [(f"{n}x{n}", "3x3") for n in (52, 26, 13)]
    assert [row[2] for row in table("darknet53")] == ["1", "2", "8", "8", "4"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_strip_writes_the_plain_graph(plain, tmp_path, encoding):
    text = insert_dropblock(plain, recipe="auto", ramp=5).tojson()
    (tmp_path / "in.json").write_text(text, encoding)
    run("strip", tmp_path / "in.json", tmp_path / "out.json")
    assert (tmp_path / "out.json").read_text() == plain.tojson()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: None,
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "[1, 2]",
        lambda text: '{"nodes": [], "heads": []}',
        lambda text: '{"nodes": [{"op": "relu", "name": "a", "inputs": [[7, 0]]}], "heads": [[0]]}',
        lambda text: text.replace("Convolution", "Unheard"),
        lambda text: "\udcff\udcfe\x00binary",
    ],
)
@pytest.mark.parametrize("command", ["plan", "strip"])
def test_a_bad_file_gets_one_line_and_nothing_is_written(plain, tmp_path, command, spoil):
    source, target, text = tmp_path / "in.json", tmp_path / "out.json", spoil(plain.tojson())
    if text is not None:
        source.write_text(text, errors="surrogateescape")
    status = status_of(command, source, *[target] * (command == "strip"))
    assert status.startswith("error: ") and "in.json" in status and "\n" not in status
    assert not target.exists()


def status_of(*words):
    """Python prints such a text, and exits with 1."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr("sys.argv", ["mxnet_dropblock", *map(str, words)])
        main()
    return stop.value.code


def test_other_refusals(plain, tmp_path):
    insert_dropblock(plain, recipe="paper", mode="always").save(str(tmp_path / "in.json"))
    assert "mode='always'" in status_of("strip", tmp_path / "in.json", tmp_path / "out.json")
    assert "resnet5 is neither a file nor the name" in status_of("plan", "resnet5")
    assert "got 'best'" in status_of("plan", "vgg11", "--recipe", "best")
    assert "(3, 4, 4) does not fit" in status_of("plan", "vgg11", "--shape", "3,4,4")
