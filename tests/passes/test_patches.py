"""Tile by tile, a network gives the whole image's result."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtbuild
from examples.mobilenet import mobilenet_v2
from tests.passes.test_vectors import chain_nodes, unpack, vectors
from tests.support import shapes
from tests.support.graphs import check_everywhere, document, node, read
from tests.support.networks import assert_outputs_close, read_back_model, run_reference
from tests.support.random_networks import random_network
from trtbuild.builder import stages as builder
from trtbuild.builder.frontends import graphs
from trtbuild.builder.frontends.read import read_model
from trtbuild.builder.graph import Graph, prune, rewrite
from trtbuild.builder.graph.liveness import layers_of, memory_profile
from trtbuild.builder.ops import OPS, load_graph
from trtbuild.builder.passes.patches import choose_stage, compare, tile
from trtbuild.builder.passes.pipeline import as_layers, for_cpu, for_tensorrt, in_patches
from trtbuild.builder.passes.precision import to_half
from trtbuild.builder.passes.qdq import quantizable, quantize
from trtbuild.core.bundle.options import BuildOptions

RANDOM = np.random.default_rng(0)
WEIGHTS = {"w": RANDOM.normal(scale=0.2, size=(3, 3, 3, 3)).astype("f"), "b": np.float32([1, 2, 3])}


def noise(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("f")


def conv(x, y, **attrs):
    return node("conv", f"{x} w b", y, **{"pads": [1] * 4} | attrs)


def every_stage(graph, grid):
    for count in range(1, len(layers_of(graph)) + 1):
        try:
            yield choose_stage(graph, grid, count)
        except trtbuild.InputError:
            continue


@vectors(lambda op: op == "Chain")
def test_chain_in_every_listed_grid(case, run_network):
    inputs, weights, outputs = unpack(case)
    layers = case["attrs"]["layers"]
    image, expected = {layers[0]["inputs"][0]: inputs["in0"]}, {layers[-1]["name"]: outputs["out0"]}
    graph = document(image, *(made for layer in layers for made in chain_nodes(layer)))
    source = read(graph, weights)
    whole = for_cpu(source.graph, source.options)
    for grid in case["attrs"]["patch_grids"]:
        stages = list(every_stage(whole, grid))
        assert len(stages) == len(layers_of(whole))
        for stage in stages:
            assert_outputs_close(run_reference(tile(stage).graph, image)[0], expected)
        options = {"patches": grid, "patch_layers": len(stages)}
        lowered = check_everywhere(run_network, graph, weights, image, expected=[expected], **options)
        assert sum(n.op == "conv" for n in lowered.nodes) >= grid[0] * grid[1]


@settings(max_examples=40)
@given(st.integers(0, 10**6), *[st.integers(8, 27)] * 2, *[st.integers(1, 4)] * 2, st.data())
def test_patched_equals_whole(seed, height, width, rows, columns, data):
    graph, inputs = random_network(seed, (height, width), batch=2), {"x": noise(2, 3, height, width)}
    stages = list(every_stage(graph, (rows, columns)))
    (expected,) = run_reference(graph, inputs)
    for stage in (data.draw(st.sampled_from(stages)), stages[-1], choose_stage(graph, (rows, columns))):
        assert_outputs_close(run_reference(tile(stage).graph, inputs)[0], expected, 1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_random_networks_in_tensorrt(seed, run_network):
    graph, inputs = random_network(seed, (13, 18)), {"x": noise(1, 3, 13, 18)}
    *_, longest = every_stage(graph, (2, 3))
    options = BuildOptions(precision="fp32", patches=(2, 3), patch_layers=len(longest.layers))
    (found,) = run_network(for_tensorrt(graph, options), inputs)
    assert_outputs_close(found, run_reference(graph, inputs)[0], 1e-2)


@pytest.mark.parametrize(
    "middle",
    [
        node("pad", "a", "z", before=[0, 0, 7, 1], after=[0, 0, 2, 9], value=0.5),
        node("crop", "a", "z", before=[0, 0, 1, 2], after=[0, 0, 2, 0], steps=[1, 1, 2, 1]),
        node("slice", "a", "z", axis=3, start=1, size=5, step=2),
        node("softmax", "a", "z", axis=1),
        node("transpose", "a", "z", order=[0, 1, 2, 3]),
        node("add", "a map", "z"),
        node("mul", "column a", "z"),
        node("sub", "a x", "z"),
        conv("a", "z", pads=[9, 0, 0, 8], strides=[2, 1]),
        node("deconv", "a w", "z", strides=[4, 2], pads=[1, 0, 2, 1]),
    ],
    ids=lambda made: made["op"],
)
def test_each_kind_of_layer(middle, run_network):
    inputs = {"x": noise(1, 3, 11, 12)}
    own = {"map": noise(11, 12), "column": noise(3, 11, 1)}
    weights = WEIGHTS | {name: array for name, array in own.items() if name in middle["inputs"]}
    graph = document(inputs, conv("x", "a"), middle, conv("z", "y"))
    source = read(graph, weights)
    count = len(layers_of(for_cpu(source.graph, source.options)))
    check_everywhere(run_network, graph, weights, inputs, tolerance=1e-4, patches="4x3", patch_layers=count)


def test_a_dynamic_batch_stays_batchable(run_network):
    graph = document({"x": [1, 3, 12, 12]}, conv("x", "a"), conv("a", "y", strides=[2, 2]))
    batches = [{"x": noise(n, 3, 12, 12)} for n in (1, 3)]
    options = {"patches": "2x2", "patch_layers": 2, "max_batch": 3}
    check_everywhere(run_network, graph, WEIGHTS, *batches, tolerance=1e-4, **options)
    assert trtbuild.build(graph, weights=WEIGHTS, target="sm89", verify=False, **options).manifest.batchable


EXCITED = document(
    {"x": [1, 3, 12, 12]},
    conv("x", "a"),
    conv("a", "small", strides=[4, 4]),
    node("upsample", "small", "large", factors=[4, 4]),
    node("reduce_mean", "large", "mean", axis=2, keep=True),
    node("mul", "large mean", "y"),
)


def check(model, weights, options):
    source, toolchain, *_ = builder.prepare(model, weights, None, options)
    source.check(toolchain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patches": 2, "patch_layers": 4}, r"layer 4, mean \(reduce_mean\), does not .* works is 3\."),
        ({"patches": 2, "patch_layers": 99}, r"works is 3\."),
        ({"patches": 4, "patch_layers": 2}, r"layer 2 leaves only 3x3 pixels .* works is 1 or 3\."),
        ({"patches": 13}, "only 12x12 pixels .* Use fewer patches"),
        ({"patches": 1, "patch_layers": 1}, "whole image"),
    ],
)
def test_an_impossible_stage_is_refused_before_the_build(options, message):
    with pytest.raises(trtbuild.InputError, match=message):
        check(EXCITED, WEIGHTS, options)


def test_models_that_cannot_be_tiled():
    with pytest.raises(trtbuild.InputError, match="fixed height and width"):
        check(shapes.WEIGHTS, None, shapes.OPTIONS | {"patches": 2, "min_size": 64})
    with pytest.raises(trtbuild.InputError, match=r"layer 1, y \(softmax\).* Leave out patches"):
        check(document({"x": [4, 4]}, node("softmax", "x", axis=1)), None, {"patches": 2})


def test_a_grid_that_cannot_help_says_so():
    manifest = trtbuild.build(EXCITED, weights=WEIGHTS, patches=2, precision="fp32", target="sm89").manifest
    assert any("patches=2x2 does not help" in note for note in manifest.notes)


def test_verification_sees_a_wrong_halo(monkeypatch):
    def shifted(g, old, inputs):
        if old.op == "crop":
            return [
                g.op(
                    "crop",
                    *inputs,
                    **old.attrs | {"before": old.attrs["after"], "after": old.attrs["before"]},
                )
            ]

    monkeypatch.setattr(graphs, "as_layers", lambda *given: rewrite(as_layers(*given), shifted))
    with pytest.raises(trtbuild.VerificationError):
        trtbuild.build(EXCITED, weights=WEIGHTS, patches=2, target="sm89")


def test_liveness_of_a_residual_block():
    g = Graph(OPS)
    x, pixels = g.input("x", "float32", (1, 2, 4, 4)), 4 * 4 * 4

    def widen(x, channels):
        return g.op("relu", g.op("conv", x, g.constant(np.ones((channels, x.shape[1], 1, 1), "f"))))

    skip = widen(x, 3)
    g.outputs = {"y": g.add(skip, widen(widen(skip, 10), 3))}
    assert memory_profile(g, layers_of(g)) == [n * pixels for n in (3, 3 + 10, 3 + 10 + 3, 3 + 3)]


def test_mobilenet_saves_memory_for_little_arithmetic():
    graph, weights = mobilenet_v2()
    source = read(graph, weights, precision="fp16", patches="4x4")
    found = in_patches(source.graph, source.options)[1]
    assert found.whole_peak_bytes == 2 * 96 * (112**2 + 56**2)
    assert found.whole_peak_bytes >= 4 * found.peak_bytes
    assert 1 < found.multiply_adds / found.whole_multiply_adds <= 1.17


@pytest.fixture(scope="module")
def detector():
    return read_model(shapes.WEIGHTS, BuildOptions.parse(shapes.OPTIONS))


def test_layer_numbers_do_not_depend_on_precision_or_input(detector):
    names = [
        [layer.name for layer in layers_of(for_cpu(detector.graph, detector.options.model_copy(update=own)))]
        for own in ({}, {"input": "uint8_bgr"})
    ]
    assert names[0] == names[1] == [layer.name for layer in layers_of(in_int8(detector))]


def in_int8(source):
    graph = for_cpu(source.graph, source.options)
    return to_half(quantize(graph, "int8", dict.fromkeys(quantizable(graph, "int8"), 1 / 8)))


def test_tiles_share_weights_and_scales(detector, run_network):
    whole = in_int8(detector)
    stage = choose_stage(whole, (2, 2), 6)
    tiled = tile(stage).graph
    assert len(tiled.constants()) == len(whole.constants())
    rounded = [n for n in tiled.nodes if n.op == "quantized_conv"]
    assert len(rounded) > sum(n.op == "quantized_conv" for n in whole.nodes)
    assert {tiled.producer(n.inputs[0]).attrs.get("scale") for n in rounded} == {1 / 8}
    assert sum(compare(stage).multiply_adds) == sum(node.multiply_adds for node in tiled.nodes)
    inputs = {"images": np.abs(noise(*whole.inputs["images"].shape)) / 3}
    (expected,), (found,) = (run_network(g, inputs) for g in map(only_taps, (whole, tiled)))
    for name, array in expected.items():
        assert np.abs(found[name] - array).mean() < 0.01 * np.abs(array).mean()


def only_taps(graph):
    graph = rewrite(graph)
    graph.outputs, graph.taps = graph.taps, {}
    return prune(graph)


@pytest.mark.parametrize("options", [{"precision": "fp32"}, {"input": "uint8_bgr", "patch_layers": 9}])
def test_a_detector_finds_the_same_objects(options):
    model = trtbuild.load(trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS, rect=False, verify=False), "cpu")
    bundle = trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS, patches="2x3", target="sm89", **options)
    assert bundle.manifest.verification.status == "passed"
    assert bundle.manifest.patches.grid == (2, 3)
    assert not any(n.op == "crop" for n in load_graph(bundle.source).nodes)
    picture, _ = shapes.scene(3)[:2]
    with read_back_model(bundle) as patched:
        (found,), (expected,) = patched.predict([picture]), model.predict([picture])
    assert len(expected)
    np.testing.assert_array_equal(found.labels, expected.labels)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-2 if "precision" in options else 0.5)
