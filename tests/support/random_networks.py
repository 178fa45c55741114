"""Random convolutional networks with branches, for property tests."""

import numpy as np

from trtbuild.builder.graph import Graph
from trtbuild.builder.ops import OPS


def random_network(seed, size, batch=1):
    """From "x", NCHW with 3 channels, to "y". A seed gives the same layers and weights at any size from 8x8."""
    return _Grower(seed).grow((batch, 3, *size))


class _Grower:
    """No draw depends on the height or the width."""

    def __init__(self, seed):
        self.random, self.g = np.random.default_rng(seed), Graph(OPS)
        self.shrinks_left = 2

    def grow(self, shape):
        g, blocks = self.g, [*[self.window] * 2, self.shrink, self.residual, self.branches, self.split]
        blocks += [self.up, self.hourglass, self.dilate, self.excite]
        maps = [self.conv(g.input("x", "float32", shape))]
        for index in range(self.random.integers(2, 7)):
            g.scope = f"block{index}"
            maps.append(self.pick(*blocks)(maps[-1]))
        g.outputs = {"y": maps[-1]}
        if self.pick(True, False):  # a second tensor that outlives the first layers
            g.outputs["side"] = self.conv(self.pick(*maps))
        return g

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def pair(self, *choices):
        return self.pick(*choices), self.pick(*choices)

    def weight(self, *shape):
        return self.g.constant(self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:])), "float32")

    def conv(self, x, channels=None, **geometry):
        """With a bias, so that padding in the wrong place shows."""
        channels = channels or self.pick(2, 4, 6)
        groups = self.pick(1, int(np.gcd(channels, x.shape[1])))
        kernel = geometry.pop("kernel", self.pair(1, 2, 3, 5))
        geometry = {"pads": "same", "dilations": self.pair(1, 1, 2), "groups": groups} | geometry
        weights = self.weight(channels, x.shape[1] // groups, *kernel), self.weight(channels)
        y = self.g.op("conv", x, *weights, **geometry)
        return self.g.op(self.pick("relu", "relu6", "silu", "tanh"), y) if self.pick(True, True, False) else y

    def pool(self, x, **geometry):
        return self.g.op(
            self.pick("max_pool", "avg_pool"), x, kernel=self.pair(2, 3), pads="same", **geometry
        )

    def window(self, x):
        return self.pick(self.conv, self.conv, self.pool)(x)

    def shrink(self, x):
        if not self.shrinks_left:
            return self.window(x)
        self.shrinks_left -= 1
        strides = self.pair(1, 2, 2, 3)
        if self.pick(True, False):
            return self.pick(self.conv, self.pool)(x, strides=strides)
        # Explicit pads, which may exceed the kernel's reach.
        pads = (*self.pair(1, 2, 3), *self.pair(1, 2))
        return self.conv(x, kernel=self.pair(1, 3), dilations=(1, 1), strides=strides, pads=pads)

    def residual(self, x):
        return self.g.binary(self.pick("add", "mul", "maximum"), x, self.conv(self.window(x), x.shape[1]))

    def branches(self, x):
        return self.g.concat([self.window(x), x, self.window(self.window(x))])

    def split(self, x):
        first, second = self.g.split(self.conv(x, 4), parts=2)
        return self.conv(self.g.concat([first, second, self.residual(second)]))

    def up(self, x):
        if self.pick(True, False):
            return self.g.op("upsample", x, factors=self.pair(1, 2, 3))
        weight = self.weight(x.shape[1], 2, *self.pair(2, 3, 4))
        return self.g.op("deconv", x, weight, strides=self.pair(1, 2, 3), pads=(*self.pair(0, 1), 0, 0))

    def hourglass(self, x):
        wide = self.g.op("upsample", self.window(x), factors=(2, 2))
        return self.g.add(x, self.conv(wide, x.shape[1], strides=(2, 2)))

    def dilate(self, x):
        taps, rates = self.weight(*self.pair(1, 2, 3), x.shape[1]), (1, *self.pair(1, 1, 2), 1)
        taps = taps if rates == (1, 1, 1, 1) else self.weight(3, 3, x.shape[1])  # a tap is always in range
        y = self.g.op("Dilation2D", self.g.transpose(x, 0, 2, 3, 1), taps, padding="SAME", rates=rates)
        return self.g.transpose(y, 0, 3, 1, 2)

    def excite(self, x):
        mean = self.g.op("reduce_mean", self.g.op("reduce_mean", x, axis=2, keep=True), axis=3, keep=True)
        return self.g.mul(x, self.g.op("sigmoid", self.conv(mean, x.shape[1], kernel=(1, 1))))
