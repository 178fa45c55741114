"""Resizing a graph gives what building it at that size does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtbuild
from examples import ssd_head
from tests.support.graphs import check_everywhere, document, node, read
from tests.support.networks import assert_outputs_close, run_reference
from tests.support.random_networks import random_network
from trtbuild.builder.frontends.resolve import resolve_tensors
from trtbuild.builder.graph.storage import dump_graph
from trtbuild.builder.ops import load_graph
from trtbuild.core.bundle.options import BuildOptions

SIZES = st.tuples(st.integers(8, 40), st.integers(8, 40))
HALVE = {"strides": [1, 2, 2, 1], "padding": "SAME"}


def draw(*shape):
    return np.random.default_rng(0).normal(0, 0.5, shape).astype(np.float32)


WEIGHTS = {"w": draw(3, 3, 3, 3), "gate": draw(3, 3, 1, 1), "dense": draw(48, 5)}


def unet(height, width, back=None):
    sizes = {} if back is None else {"input_sizes": [1, *back, 3]}
    return document(
        {"x": [1, height, width, 3]},
        node("Conv2D", "x w", "down", **HALVE),
        node("Conv2DBackpropInput", "down w", "up", **HALVE, **sizes),
        node("add", "x up", "join"),
    )


def excited(height, width, **pool):
    return document(
        {"x": [1, 3, height, width]},
        node("avg_pool", "x", "mean", kernel=[height, width], **pool),
        node("conv", "mean gate", "weights"),
        node("mul", "x weights"),
    )


def reshaped(shape, *targets):
    names = ["x", *(f"y{index}" for index in range(len(targets)))]
    steps = [
        node("reshape", a, b, shape=list(to)) for a, b, to in zip(names, names[1:], targets, strict=False)
    ]
    return document({"x": list(shape)}, *steps, outputs=names[1:])


def outputs(graph, **inputs):
    return run_reference(graph, inputs)[0]


@settings(max_examples=40)
@given(st.integers(0, 10_000), SIZES, SIZES, SIZES)
def test_resized_equals_built_at_that_size(seed, first, second, third):
    graph, x = random_network(seed, (first[0] + 32, first[1] + 32)), draw(1, 3, *third)
    for size in (second, third):  # twice, through a bundle's storage
        graph = load_graph(dump_graph(resolve_tensors(graph, BuildOptions(size=size), ("x",)).graph))
    assert_outputs_close(outputs(graph, x=x), outputs(random_network(seed, third), x=x), 0)


@pytest.mark.parametrize(
    "old, new",
    [
        (unet(8, 8), unet(12, 6)),
        (unet(8, 7, back=(8, 7)), unet(11, 14, back=(11, 14))),
        (excited(6, 4), excited(9, 11)),
        (reshaped((1, 4, 6, 3), (1, 24, 3), (1, 4, 6, -1)), reshaped((1, 8, 5, 3), (1, 40, 3), (1, 8, 5, 3))),
        (reshaped((1, 4, 6, 2), (-1, 12, 4), (48,)), reshaped((1, 8, 6, 2), (1, 24, 4), (96,))),
    ],
    ids=["same", "input_sizes", "squeeze-excitation", "reshape", "flatten"],
)
def test_what_states_a_size_follows(old, new, run_network):
    shape = new["inputs"][0]["shape"]
    size, x = shape[2:] if shape[1] == 3 else shape[1:3], draw(*shape)
    expected = outputs(read(new, WEIGHTS).graph, x=x)
    check_everywhere(run_network, old, WEIGHTS, {"x": x}, expected=[expected], size=size)


@pytest.mark.parametrize(
    "make, shape",
    [
        (lambda h, w: unet(h, w, back=(h, w)), lambda h, w: (1, h, w, 3)),
        (excited, lambda h, w: (1, 3, h, w)),
        (lambda h, w: reshaped((1, h, w, 3), (-1, h * w, 3)), lambda h, w: (1, h, w, 3)),
    ],
)
def test_a_range_of_sizes_with_a_batch(make, shape, run_network):
    sizes = [(4, 6), (16, 10)]
    inputs = [{"x": draw(*shape(*size))} for size in sizes]
    expected = [outputs(read(make(*size), WEIGHTS).graph, **x) for size, x in zip(sizes, inputs, strict=True)]
    options = {"min_size": 4, "max_size": 16, "max_batch": 2}
    check_everywhere(run_network, make(8, 8), WEIGHTS, *inputs, expected=expected, **options)


def test_an_ordinary_pool_stays_one_through_a_size_that_it_covers():
    graph = document({"x": [1, 3, 8, 8]}, node("avg_pool", "x", kernel=[4, 4], strides=[4, 4]))
    small = trtbuild.build(graph, size=4, verify=False)
    again = trtbuild.build(small, size=(12, 16), verify=False).manifest
    assert (again.outputs[0].shape, again.options.size, again.assumptions) == ((1, 3, 3, 4), (12, 16), ())
    assert "'mean' covered its whole input" in read(excited(4, 4), WEIGHTS, size=8).assumptions[0]


def test_priors_are_made_again():
    def priors(height, width, **options):
        graph = document(
            {"image": [1, 3, height, width]},
            node("max_pool", "image", "cells", kernel=[4, 4], strides=[4, 4]),
            node("PriorBox", "cells image", min_sizes=[6], image_h=height, image_w=width),
        )
        return outputs(read(graph, **options).graph, image=draw(1, 3, 24, 12))

    assert_outputs_close(priors(16, 16, size="24x12"), priors(24, 12))


def test_size_fixes_a_dynamic_graph():
    shapes = {"stem": (16, 16, 3, 32), "offsets_filter": (3, 3, 32, 16), "logits_filter": (3, 3, 32, 12)}
    graph = read(ssd_head.GRAPH, {name: draw(*shape) for name, shape in shapes.items()}, size="320x48").graph
    assert graph.outputs["boxes"].shape == (1, 20 * 3 * 4, 4)


CLASSIFIER = document(
    {"x": [1, 8, 8, 3]},
    node("Conv2D", "x w", "map", **HALVE),
    node("reshape", "map", "flat", shape=[1, 48]),
    node("matmul", "flat dense", "fc"),
)
VALID = document({"x": [1, 8, 8, 3]}, node("Conv2D", "x w", "narrow", padding="VALID"))
TWO = document(
    {"a": [1, 3, 8, 8], "b": [1, 3, 4, 4]},
    node("upsample", "b", "big", factors=[2, 2]),
    node("max_pool", "a", "p", kernel=[1, 1]),
    node("add", "p big"),
)
STRIDED = document({"x": [1, 3, 8, 8]}, node("TensorAsStrided", "x", "view", sizes=[4], strides=[2]))


@pytest.mark.parametrize(
    "graph, options, phrases",
    [
        (
            unet(8, 8),
            {"size": "11x20"},
            ["at 11x20: node 'join' (add)", "sizes that work are 10x20 and 12x20"],
        ),
        (unet(8, 8), {"shapes": "x:1x11x13x3"}, ["join' (add)", "10x12 and 12x14"]),
        (unet(8, 8), {"min_size": 5}, ["5x5 to 8x8", "4x4 and 6x6"]),
        (VALID, {"size": 2}, ["narrow' (Conv2D)", "size that works is 3x3"]),
        (CLASSIFIER, {"size": 32}, ["fc' (matmul)", "size that works is 8x8"]),
        (STRIDED, {"size": 16}, ["view' (TensorAsStrided)", "one input shape", "8x8"]),
        (reshaped((1, 3, 8, 8), (1, 3, 4, 2, -1)), {"size": 16}, ["parts an axis into [4, 2]", "8x16"]),
        (TWO, {"size": 16}, ["inputs differ in size. Use shapes"]),
        (reshaped((1, 6), (6,)), {"size": 16}, ["no input has four axes"]),
        (VALID, {"shapes": "z:1,x:1x2"}, ["'z' is not an input; the inputs are x", "'x' has 4 axes, not 2"]),
        (VALID, {"shapes": "x:1x9x9x3", "size": 9}, ["size: shapes is given too"]),
        (VALID, {"shapes": "x:2x9x9x3", "max_batch": 4}, ["max_batch: shapes sets the batch of 'x' too"]),
        (VALID, {"shapes": "x:1x9..4x9x3"}, ["is not a shape for 'x'"]),
        (VALID, {"shapes": "1x9x9x3"}, ["give each input's name"]),
        (VALID, {"shapes": "x:1,x:2"}, ["named twice"]),
        (VALID, {"shapes": "x:1x99999999x99999999x3"}, ["2^31"]),
    ],
)
def test_an_impossible_size_names_the_node_and_what_works(graph, options, phrases):
    with pytest.raises(trtbuild.InputError) as caught:
        read(graph, WEIGHTS, **options)
    assert all(phrase in str(caught.value) for phrase in phrases), caught.value


@pytest.mark.parametrize(
    "shapes",
    [
        "a:-1x3x4..12x12, b:1x3x2..6x6",
        '{"a": [null, 3, [4, 12], 12], "b": "1x3x2..6x6"}',
        {"a": (-1, 3, (4, 12, 12), 12), "b": [1, 3, "2..6", 6]},
    ],
)
def test_shapes_resizes_each_input_and_survives_a_rebuild(shapes):
    bundle = trtbuild.build(TWO, shapes=shapes, verify=False)
    (y,) = trtbuild.build(bundle, max_batch=2).manifest.outputs
    assert (y.min_shape, y.max_shape) == ((1, 3, 4, 12), (2, 3, 12, 12))
