"""Saved states of nets whose default places were others."""

import json

from mxnet_dropblock import (
    AdaptiveSchedule,
    LinearSchedule,
    add_dropblock,
    dropblock_layers,
    insert_dropblock,
    load_state,
    save_state,
)

import pytest
from mxnet.gluon.model_zoo import vision

from support.graphs import S, attention_net, classifier, pose_net, trunk
from support.helpers import GOLDEN

pytestmark = pytest.mark.filterwarnings("error:.*get no DropBlock")


def test_a_state_that_was_saved_with_earlier_places_still_loads(tmp_path):
    """The golden file also has a layer on SqueezeNet's scores."""
    net, schedule, file = vision.squeezenet1_0(), LinearSchedule(8), tmp_path / "state.json"
    layers = add_dropblock(net, schedule=schedule, seed=1)
    with pytest.warns(UserWarning, match="other default places.*15 layers that remain"):
        load_state(net, GOLDEN / "squeezenet-state-v1.json")
    assert schedule.position == 3
    assert {each._record.progress.next_call() for each in layers} == {2}

    save_state(net, file)
    other = vision.squeezenet1_0()
    add_dropblock(other, schedule=LinearSchedule(8), seed=1, stages=[4])
    with pytest.raises(ValueError, match="cannot restore"):
        load_state(other, file)


def test_a_state_whose_layers_have_all_moved_restores_the_schedule(tmp_path):
    schedule, file = LinearSchedule(8), tmp_path / "state.json"
    net = vision.vgg11()
    add_dropblock(net, schedule=schedule, seed=1)
    layers = {"gone.dropblock": {"position": 5, "seed": 9, "calls": [4]}}
    file.write_text(json.dumps({"format": "mxnet_dropblock.net", "version": 1, "layers": layers}))
    with pytest.warns(UserWarning, match="other default places"):
        load_state(net, file)
    assert schedule.position == 5


def model_named(name, schedule):
    options = {"schedule": schedule, "seed": 1}
    if name == "attention":
        return insert_dropblock(classifier(attention_net()[-1]), **options)
    if name == "rounds":
        return insert_dropblock(S.Group(pose_net(trunk())[-1]), **options)
    net = pytest.importorskip("gluoncv2.model_provider").get_model(name)
    add_dropblock(net, **options)
    return net


@pytest.mark.filterwarnings("ignore:.*get no DropBlock")
@pytest.mark.parametrize(
    "name", ["attention", "rounds", "resattnet56", "octresnet10_ad2", "diaresnet20_cifar10"]
)
def test_a_state_of_the_fourth_release_loads_where_the_places_have_moved(name, tmp_path):
    stored = json.loads((GOLDEN / "moved-states-v2.json").read_text())[name]
    schedule, file = AdaptiveSchedule(), tmp_path / "state.json"
    file.write_text(json.dumps(stored["state"]))
    model = model_named(name, schedule)
    with pytest.warns(UserWarning, match="other default places"):
        load_state(model, file)
    assert schedule.share == stored["share"] > 0
    assert {each.schedule for each in dropblock_layers(model)} == {schedule}


def test_an_ordinary_classifier_still_refuses_a_state_of_other_stages(tmp_path):
    net, file = vision.resnet18_v1(), tmp_path / "state.json"
    add_dropblock(net, schedule=LinearSchedule(8), stages=[3, 4])
    save_state(net, file)
    file.write_text(json.dumps({**json.loads(file.read_text()), "version": 2}))
    other = vision.resnet18_v1()
    add_dropblock(other, schedule=LinearSchedule(8), stages=[4])
    with pytest.raises(ValueError, match="Build the net as it was"):
        load_state(other, file)
