import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.networks import assert_outputs_close, run_reference
from trtbuild.builder.graph import Graph
from trtbuild.builder.graph.core import Profile
from trtbuild.builder.ops import OPS
from trtbuild.builder.ops.detection import efficient_nms_fields
from trtbuild.builder.passes.detection import DETECTION_OUTPUTS, lower_detection, suppression_rounds
from trtbuild.builder.passes.precision import to_half

DEFAULTS = {
    "conf": 0.25,
    "iou": 0.7,
    "max_det": 300,
    "max_candidates": 1024,
    "agnostic": False,
    "multi_label": False,
}
BINS = 16


def head(counts, classes, batches=(1, 1), **options):
    """A graph of one `detect` node, for `counts` = (fewest, most) anchors."""
    g = Graph(OPS)
    corners = list(zip((batches[0], batches[1], batches[1]), (counts[0], counts[1], counts[1]), strict=True))
    inputs = [
        g.input("boxes", "float32", Profile(*((b, n, 4 * BINS) for b, n in corners))),
        g.input("classes", "float32", Profile(*((b, n, classes) for b, n in corners))),
        g.input("anchors", "float32", Profile(*((n, 3) for _, n in corners))),
    ]
    g.outputs = dict(zip(DETECTION_OUTPUTS, g.node("detect", inputs, **DEFAULTS | options), strict=True))
    return g


def crowd(seed, batch, count, classes):
    """Heavily overlapping boxes around a few centres, with distinct scores."""
    random = np.random.default_rng(seed)
    centres = random.uniform(100, 500, (1 + count // 40, 2))
    positions = centres[random.integers(len(centres), size=count)] + random.normal(0, 12, (count, 2))
    logits = random.permutation(np.linspace(-6, 2, batch * count * classes)).reshape(batch, count, classes)
    return {
        "boxes": random.normal(0, 1, (batch, count, 4 * BINS)).astype(np.float32),
        "classes": logits.astype(np.float32),
        "anchors": np.column_stack([positions, np.full(count, 8)]).astype(np.float32),
    }


def squares(centres, logits, stride):
    """Boxes that reach 10 strides from each centre."""
    boxes = np.tile(np.where(np.arange(BINS) == 10, 30, 0), (1, len(centres), 4))
    anchors = [(x, y, stride) for x, y in centres]
    return {
        name: np.array(v, np.float32)
        for name, v in {"boxes": boxes, "classes": [logits], "anchors": anchors}.items()
    }


@settings(max_examples=150)
@given(
    seed=st.integers(0, 10**6),
    batch=st.integers(1, 3),
    count=st.integers(1, 150),
    classes=st.integers(1, 5),
    efficient=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "conf": st.sampled_from([0, 0.001, 0.25, 0.6]),
            "iou": st.sampled_from([0, 0.3, 0.45, 0.7, 0.9, 1]),
            "max_det": st.sampled_from([1, 7, 300]),
            "max_candidates": st.sampled_from([1, 20, 1024]),
            "agnostic": st.booleans(),
            "multi_label": st.booleans(),
        }
    ),
)
def test_lowered_nms_equals_greedy_nms(seed, batch, count, classes, efficient, options):
    graph, inputs = (
        head((count, count), classes, (batch, batch), **options),
        crowd(seed, batch, count, classes),
    )
    lowered = lower_detection(graph, efficient=efficient)
    assert_outputs_close(*run_reference(lowered, inputs), *run_reference(graph, inputs), 1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_candidates": 7},
        {"max_candidates": 100, "iou": 0.45},
        {"max_candidates": 33, "iou": 0.3},
        {"max_candidates": 256},
        {"max_candidates": 512, "agnostic": True},
        {"max_candidates": 3840, "conf": 0.01, "multi_label": True, "max_det": 1000},
    ],
    ids=str,
)
def test_network_nms_equals_greedy_nms(options, dynamic, run_network):
    graph = head((21 if dynamic else 2100, 2100), 4, (1, 2 if dynamic else 1), **options)
    inputs = [crowd(0, 1, 21, 4), crowd(1, 2, 2100, 4)] if dynamic else [crowd(2, 1, 2100, 4)]
    found = run_network(lower_detection(graph, efficient=False), *inputs)
    for actual, expected in zip(found, run_reference(graph, *inputs), strict=True):
        assert expected["num_dets"].min() > 0
        assert_outputs_close(actual, expected, 1e-4)


def test_equal_large_boxes_of_class_79_leave_one_in_fp16(run_network):
    logits = np.full((2, 80), -9.0)
    logits[:, 79] = 3
    graph = lower_detection(to_half(head((2, 2), 80)), efficient=False)
    (found,) = run_network(graph, squares([(320, 320)] * 2, logits, stride=15))
    assert (found["num_dets"].item(), found["labels"][0, 0]) == (1, 79)
    np.testing.assert_allclose(found["bboxes"][0, 0], [170, 170, 470, 470], atol=0.01)
    np.testing.assert_allclose(found["scores"][0, :2], [0.9526, 0], atol=1e-3)


def test_a_chain_longer_than_the_rounds_gains_boxes_and_loses_none():
    """Each box overlaps only its neighbours, so greedy NMS keeps every other one."""
    rounds = suppression_rounds(0.25)

    def kept(count):
        inputs = squares([(20 * i, 0) for i in range(count)], np.linspace(5, 1, count)[:, None], stride=8)
        (found,) = run_reference(lower_detection(head((count, count), 1), efficient=False), inputs)
        return {round((x + 80) / 20) for x in found["bboxes"][0, : found["num_dets"].item(), 0]}

    assert kept(rounds + 1) == set(range(0, rounds + 1, 2))
    assert kept(rounds + 6) > set(range(0, rounds + 6, 2))


def test_efficient_nms_gets_every_field_with_its_type():
    node = next(n for n in lower_detection(head((9, 9), 2), efficient=True).nodes if n.op == "efficient_nms")
    fields = {name: (array.dtype.name, array.item()) for name, array in efficient_nms_fields(node).items()}
    assert fields == {
        "score_threshold": ("float32", pytest.approx(0.25)),
        "iou_threshold": ("float32", pytest.approx(0.7)),
        "max_output_boxes": ("int32", 300),
        "background_class": ("int32", -1),
        "score_activation": ("int32", 0),
        "box_coding": ("int32", 0),
        "class_agnostic": ("int32", 0),
    }
    assert fields["score_threshold"][1] > 0.25
