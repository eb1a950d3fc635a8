"""Saved states of nets whose default places were others."""

import json

from mxnet_dropblock import (
    LinearSchedule,
    add_dropblock,
    load_state,
    save_state,
)

import pytest
from mxnet.gluon.model_zoo import vision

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
