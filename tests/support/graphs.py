"""Small graphs whose nodes have known names, for the tests of places."""

from mxnet_dropblock import insert_dropblock

import mxnet as mx

from support.nets import rows

S = mx.sym
DATA = S.var("data")


def conv(x, name, channels=8, stride=1, kernel=3):
    shape = {"kernel": (kernel,) * 2, "pad": (kernel // 2,) * 2, "stride": (stride,) * 2}
    return S.Convolution(x, num_filter=channels, name=f"{name}_conv", **shape)


def layer(x, name, *args, **options):
    return S.relu(conv(x, name, *args, **options), name=name)


def pooled(x):
    return S.flatten(S.Pooling(x, kernel=(1, 1), global_pool=True, pool_type="avg"))


def classifier(x):
    return S.FullyConnected(pooled(x), num_hidden=4)


def trunk(activation=lambda x, name: S.relu(x, name=name)):
    x = DATA
    for name in "abc":
        x = activation(conv(x, name, stride=2), name)
    return x


def unit(x, name):
    return S.elemwise_add(x, conv(layer(x, name), f"{name}_end"), name=f"{name}_sum")


def places(symbol, recipe="auto", **options):
    return [row[0] for row in rows(insert_dropblock(symbol, recipe=recipe, ramp=0, **options))]


def enlarged(x):
    return S.UpSampling(x, scale=2, sample_type="nearest")


def attention_module(x, name, depth, is_gated=True):
    """A trunk, and a mask that comes from a detour through `depth` coarser maps."""
    mask = x
    for level in range(depth):
        mask = unit(S.Pooling(mask, kernel=(2, 2), stride=(2, 2)), f"{name}_mask{level}")
    for _ in range(depth):
        mask = enlarged(mask)
    features = unit(x, f"{name}_trunk")
    return features * S.sigmoid(mask) if is_gated else S.concat(features, mask)


def attention_net(is_gated=True):
    """Returns the outputs of its four stages."""
    stages = [DATA]
    for name, depth in zip("abc", (3, 2, 1)):
        x = unit(conv(stages[-1], f"to_{name}", stride=2), f"{name}_first")
        stages.append(attention_module(x, name, depth, is_gated))
    return [*stages[1:], unit(conv(stages[-1], "to_d", stride=2), "d_first")]


def pose_net(features, rounds=3, heads="ab", head=layer, reads_features=True):
    """Returns the predictions of each round."""
    x, predictions = features, []
    for index in range(rounds):
        names = [f"head{index}{side}" for side in heads]
        predictions.append([conv(head(x, name), f"{name}_out", 3, kernel=1) for name in names])
        x = S.concat(*predictions[-1], *([features] if reads_features else []))
    return predictions
