"""What becomes of added layers when their Gluon blocks are replaced."""

from mxnet_dropblock import (
    add_dropblock,
    dropblock_layers,
    remove_dropblock,
)

import mxnet as mx
import pytest
from mxnet.gluon import nn

from support.helpers import gluoncv_module, in_training
from support.nets import small_resnet

pytestmark = pytest.mark.filterwarnings("error:.*get no DropBlock")


def replace_norms(block, make):
    for key, child in list(block._children.items()):
        if isinstance(child, nn.BatchNorm):
            block._children[key] = make()
            if key in vars(block):
                vars(block)[key] = block._children[key]
        replace_norms(child, make)


@pytest.mark.one_path
def test_layers_stay_when_batchnorms_are_replaced(hybridize):
    net = gluoncv_module("model_zoo").get_model("resnet18_v1b")
    layers = add_dropblock(hybridize(net), recipe="paper")
    replace_norms(net, nn.BatchNorm)
    net.initialize()
    in_training(net, mx.nd.ones((2, 3, 64, 64)))
    assert [each._record.progress.masks_drawn() for each in layers] == [1] * 12
    assert remove_dropblock(net) == layers and not dropblock_layers(net)


@pytest.mark.filterwarnings("error:.*have been replaced")
def test_layers_that_leave_with_a_larger_block_are_reported_once():
    net = small_resnet(1, "BasicBlock")
    add_dropblock(net, recipe="auto", ramp=0)
    net.features._children["3"] = nn.Conv2D(8, 1)
    with pytest.warns(UserWarning, match=r"'features.3.1.body.4'\] have been replaced") as caught:
        net.initialize()
    assert sum("have been replaced" in str(each.message) for each in caught) == 1
    assert len(dropblock_layers(net)) == 4
