"""save_state and load_state."""

import json
from concurrent.futures import ThreadPoolExecutor

from mxnet_dropblock import LinearSchedule, add_dropblock, dropblock_layers, load_state, save_state

import mxnet as mx
import pytest
from mxnet.gluon.model_zoo import vision

from support import reference
from support.helpers import (
    GOLDEN,
    array,
    assert_same_bits,
    gluoncv_module,
    in_training,
    noise,
    run_script,
)
from support.nets import small_resnet, with_states, wrapped

RUN = """
    from mxnet import autograd, gluon
    from support.nets import with_states

    contexts, folder = {contexts}, "{folder}"
    mx.random.seed({start})
    net = with_states(gluon.nn.Conv2D(8, 3, in_channels=3))
    if {start}:
        net.load_parameters(f"{{folder}}/net.params", contexts)
    else:
        net.initialize(ctx=contexts)
    net.hybridize(static_alloc=True, static_shape=True)
    trainer = gluon.Trainer(net.collect_params(), "sgd", dict(learning_rate=0.01, momentum=0.9))
    net[1].schedule.follow(trainer)
    if {start}:
        trainer.load_states(f"{{folder}}/trainer.states")
        mxnet_dropblock.load_state(net, f"{{folder}}/dropblock.json")

    for step in range({start}, {stop}):
        data = np.random.RandomState(step).uniform(size=(4, 3, 12, 12))
        with autograd.record():
            outputs = [net(mx.nd.array(data, ctx)) for ctx in contexts]
        autograd.backward(outputs)
        trainer.step(1000)
        net[3].schedule.step()

    net.save_parameters(f"{{folder}}/net.params")
    trainer.save_states(f"{{folder}}/trainer.states")
    mxnet_dropblock.save_state(net, f"{{folder}}/dropblock.json")
    print(net[0].weight.data(contexts[0]).asnumpy().tobytes().hex())
"""
GOLDEN_FILE = GOLDEN / "net-v1.json"


def state_of(net, folder):
    save_state(net, folder / "now.json")
    return json.loads((folder / "now.json").read_text())


@pytest.mark.parametrize("replicas", [pytest.param(1, marks=pytest.mark.one_path), 2])
def test_a_resumed_run_ends_as_an_unbroken_one(ctx, tmp_path, replicas):
    if replicas > 1 and ctx.device_type == "gpu" and mx.context.num_gpus() < replicas:
        pytest.skip("MXNet has one GPU here")
    contexts = f"[mx.{ctx.device_type}(i) for i in range({replicas})]"

    def run(start, stop):
        script = RUN.format(folder=tmp_path, contexts=contexts, start=start, stop=stop)
        # Each process would otherwise time cuDNN's algorithms anew, and they round differently.
        return run_script(script, MXNET_CUDNN_AUTOTUNE_DEFAULT="0")

    unbroken = run(0, 10)
    assert run(0, 4) != unbroken
    assert run(4, 10) == unbroken


def test_the_golden_state_opens_whole(ctx, hybridize, tmp_path):
    net = hybridize(with_states())
    in_training(net, mx.nd.ones((2, 8, 10, 10)))
    load_state(net, GOLDEN_FILE)
    assert state_of(net, tmp_path) == {**json.loads(GOLDEN_FILE.read_text()), "version": 3}
    assert (net[1].schedule.position, net[3].schedule.position) == (8, 0)

    expected = reference.mask((2, 8, 10, 10), reference.sequence_key(1, 5), p=0.3)
    expected = expected & reference.mask(
        (2, 8, 10, 10), reference.sequence_key(2, 6), p=0.2, block_size=2
    )
    assert_same_bits(in_training(net, mx.nd.ones((2, 8, 10, 10))) != 0, expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_opens(tmp_path, encoding):
    net, file = with_states(), tmp_path / "state.json"
    file.write_bytes(GOLDEN_FILE.read_text().replace("\n", "\r\n").encode(encoding))
    load_state(net, file)
    assert net[1].schedule.position == 8


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.update(version=4), "version must be 3 in this release, got 4"),
        (lambda state: state.update(format="mxnet_dropblock.stream"), "format must be"),
        (lambda state: state.update(layers=[]), r"layers must be a dictionary, got \[\]"),
        (lambda state: state["layers"].pop("3"), "the net has .* layer '3'"),
        (lambda state: state["layers"].update(x={}), "the file has .* layer 'x'"),
        (lambda state: state["layers"]["3"].pop("calls"), "layer '3' must .* keys position, seed"),
        (lambda state: state["layers"]["3"].update(seed=4), "seed of layer '3' must be 3, got 4"),
        (lambda state: state["layers"]["3"].update(calls=3), "calls of layer '3' .* got 3"),
        (lambda state: state["layers"]["3"].update(calls=[2**48]), "calls of .* got 2814"),
        (lambda state: state["layers"]["3"].update(position=0.5), "position of .* got 0.5"),
        (lambda state: state["layers"]["2.2"].update(position=7), "must be 8, as for .* got 7"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(tmp_path, spoil, message):
    net, file, state = with_states(), tmp_path / "state.json", json.loads(GOLDEN_FILE.read_text())
    spoil(state)
    file.write_text(json.dumps(state))
    with pytest.raises(ValueError, match=f"{file}: .*{message}"):
        load_state(net, file)
    assert state_of(net, tmp_path) == state_of(with_states(), tmp_path)


@pytest.mark.parametrize(
    "content", [b"", b'{"format": ', b"\x89PNG\xff", b"[" * 10**5, b"null"], ids=len
)
def test_a_file_of_another_kind_is_named(tmp_path, content):
    (tmp_path / "state").write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot restore from {tmp_path}/state"):
        load_state(with_states(), tmp_path / "state")


@pytest.mark.parametrize(
    ("make", "saved_with", "is_advised"),
    [
        (lambda: small_resnet(1, "BasicBlock"), {"recipe": "paper"}, True),
        (lambda: small_resnet(2, "BasicBlock"), {"recipe": "paper"}, True),
        (lambda: small_resnet(1, "BasicBlock"), {"stages": [1, 2, 3]}, False),
        (lambda: small_resnet(1, "BasicBlock"), {"after": "features.2"}, False),
        (vision.vgg11, {"stages": [3, 4, 5]}, False),
    ],
)
def test_the_paper_recipe_is_advised_only_where_a_shortcut_is_missing(
    tmp_path, make, saved_with, is_advised
):
    saved, net = make(), make()
    add_dropblock(saved, ramp=4, **saved_with)
    add_dropblock(net, ramp=4)
    save_state(saved, tmp_path / "state")
    with pytest.raises(ValueError, match="but the net has none there") as caught:
        load_state(net, tmp_path / "state")
    assert ("recipe='paper'" in str(caught.value)) == is_advised


def test_a_failed_save_names_the_file_and_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError, match=f"{tmp_path}/folder'"):
        save_state(with_states(), tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_a_link_stays_a_link_and_the_file_keeps_its_mode(tmp_path):
    file, link = tmp_path / "state.json", tmp_path / "latest"
    link.symlink_to(file.name)
    save_state(with_states(), link)
    file.chmod(0o640)
    file.write_text("")
    save_state(with_states(), link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o640
    assert json.loads(file.read_text()) == state_of(with_states(), tmp_path)


def test_threads_save_to_one_file(tmp_path):
    net, file = with_states(), tmp_path / "state.json"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (save_state(net, file), load_state(net, file)), range(200)))
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("wrap", [wrapped, lambda net: net(mx.sym.var("data"))])
def test_layers_that_only_a_graph_holds(tmp_path, wrap):
    nets, file = [with_states() for _ in range(2)], tmp_path / "state.json"
    first, second = map(wrap, nets)
    nets[0][1].schedule.position = 7
    in_training(nets[0], mx.nd.ones((2, 8, 10, 10)))
    save_state(first, file)
    load_state(second, file)
    assert state_of(nets[1], tmp_path) == state_of(nets[0], tmp_path)
    assert state_of(nets[1], tmp_path) != state_of(with_states(), tmp_path)

    file.write_text(json.dumps({**state_of(first, tmp_path), "version": 1, "layers": {}}))
    with pytest.warns(UserWarning, match="holds nothing for the 4 layers inside a SymbolBlock"):
        load_state(second, file)


def detector(schedule):
    """GluonCV's SSD, which keeps its backbone as a SymbolBlock."""
    backbone = vision.ResNetV1(vision.BasicBlockV1, [1, 1, 1], [8, 8, 16, 32], prefix="net_")
    if schedule:
        add_dropblock(backbone, 0.3, 2, schedule, seed=1)
    return gluoncv_module("model_zoo.ssd.ssd").SSD(
        *(backbone, 64, ["stage2_activation0", "stage3_activation0"], [16]),
        *([8, 16, 32, 64], [[1, 2, 0.5]] * 3, [8, 16, 32], ["thing"]),
        prefix="ssd_",
    )


@pytest.mark.filterwarnings("ignore:Parameter .* is already initialized")
def test_gluoncvs_ssd_trains_stops_and_resumes(tmp_path):
    weights, states, ours = (str(tmp_path / name) for name in ("params", "states", "json"))

    def run(start, stop, steps=4):
        mx.random.seed(start)
        schedule = LinearSchedule(steps)
        net = detector(schedule)
        net.load_parameters(weights) if start else net.initialize()
        net.hybridize(static_alloc=True)
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"momentum": 0.9})
        schedule.follow(trainer)
        if start:
            trainer.load_states(states)
            load_state(net, ours)
        losses = []
        for _ in range(start, stop):
            with mx.autograd.record():
                classes, boxes, _ = net(array(noise((2, 3, 64, 64))))
                loss = classes.square().mean() + boxes.square().mean()
            loss.backward()
            trainer.step(1)
            losses.append(loss.asscalar())
        net.save_parameters(weights)
        trainer.save_states(states)
        save_state(net, ours)
        assert [layer.rate for layer in dropblock_layers(net)][-1] == 0.3 * schedule.share
        return losses

    unbroken = run(0, 6)
    assert unbroken[-1] < unbroken[0] and run(0, 6, steps=1)[1:] != unbroken[1:]
    assert run(0, 3) + run(3, 6) == unbroken
    detector(None).load_parameters(weights)
