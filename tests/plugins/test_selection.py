"""The selection kernels' own source against a plain greedy NMS, and against the reference's decoding."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.kernels import POISON, run_captured
from trtbuild.builder.reference.meanings.detection import detect
from trtbuild.runtime.device.gpu import gpus
from trtbuild_plugins.cuda import Program, compile_source
from trtbuild_plugins.selection import MOST_CANDIDATES, Head, selection_steps

CORNERS = Head("float32", classes=3, bins=0, logits=False)
NOTHING = np.zeros(4, np.float32)


def select(head, boxes, scores, requests, grid=NOTHING, extras=NOTHING, most=MOST_CANDIDATES):
    """Each image's kept rows, and its number of candidates."""
    batch, most_rows = len(requests), max(request["max_det"] for request in requests)
    steps, workspace = selection_steps(head, batch, scores.shape[1], most_rows, most)
    with gpus()[0].current():
        program = Program(steps)
    inputs = [boxes, scores, grid, extras, np.stack([head.thresholds(**request) for request in requests])]
    outputs = [((batch, 2), "uint32"), ((batch, most_rows, head.columns), "float32")]
    summary, rows = run_captured(program.enqueue, inputs, outputs, workspace)
    assert all(
        (own[kept:].view(np.uint8) == POISON).all() for own, (kept, _) in zip(rows, summary, strict=True)
    )
    return [(own[:kept], found) for own, (kept, found) in zip(rows, summary, strict=True)]


def greedy(boxes, scores, most, conf, iou, max_det, agnostic=False, multi_label=False, labels=None):
    candidates = [
        (*box, row[label], label)
        for box, row in zip(boxes, scores, strict=True)
        for label in (range(len(row)) if multi_label else [row.argmax()])
        if row[label] > np.float32(conf) and (labels is None or label in labels)
    ]
    kept = np.empty((0, 6), np.float32)
    for row in np.array(sorted(candidates, key=lambda row: -row[4])[:most], np.float32):
        shared = (np.minimum(kept[:, 2:4], row[2:4]) - np.maximum(kept[:, :2], row[:2])).clip(0).prod(1)
        union = (kept[:, 2:4] - kept[:, :2]).prod(1) + (row[2:4] - row[:2]).prod() - shared
        clashes = (shared / np.maximum(union, 1e-12) > np.float32(iou)) & (agnostic | (kept[:, 5] == row[5]))
        if len(kept) < max_det and not clashes.any():
            kept = np.vstack([kept, row])
    return kept, len(candidates)


def assert_greedy(boxes, scores, requests, most=MOST_CANDIDATES):
    results = select(CORNERS, boxes, scores, requests, most=most)
    for (rows, found), *image, request in zip(results, boxes, scores, requests, strict=True):
        expected, candidates = greedy(*image, most, **request)
        np.testing.assert_array_equal(rows, expected)
        assert found == candidates
    return results


def crowd(seed, batch, anchors, side, levels):
    """Whole pixels and few score levels, so that scores tie and overlaps land exactly on thresholds."""
    random = np.random.default_rng(seed)
    low = random.integers(0, side, (batch, anchors, 2))
    boxes = np.concatenate([low, low + random.integers(0, 9, low.shape)], axis=2)
    scores = random.integers(0, levels, (batch, anchors, CORNERS.classes)) / levels
    return boxes.astype(np.float32), scores.astype(np.float32)


REQUESTS = st.fixed_dictionaries(
    {
        "conf": st.sampled_from([0, 0.25, 0.5, 0.9, 1]),
        "iou": st.sampled_from([0, 0.25, 0.5, 0.7, 1]),
        "max_det": st.sampled_from([1, 7, 128, 300]),
        "agnostic": st.booleans(),
        "multi_label": st.booleans(),
        "labels": st.none() | st.lists(st.integers(0, 2), unique=True),
    }
)


@pytest.mark.gpu
@settings(max_examples=60)
@given(
    st.integers(0, 1000),
    st.sampled_from([1, 33, 128, 129, 700]),
    st.sampled_from([4, 40]),
    st.sampled_from([4, 1000]),
    st.sampled_from([1, 100, MOST_CANDIDATES]),
    st.lists(REQUESTS, min_size=1, max_size=3),
)
def test_each_image_gets_greedy_nms_at_its_own_thresholds(seed, anchors, side, levels, most, requests):
    assert_greedy(*crowd(seed, len(requests), anchors, side, levels), requests, most)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "anchors"), [(5, 33), (9, 33), (2, 256), (2, 257)])
def test_each_image_keeps_its_own_candidates_in_large_batches_and_whole_blocks(batch, anchors):
    assert_greedy(*crowd(0, batch, anchors, 40, 1000), [{"conf": 0.25, "iou": 0.5, "max_det": 7}] * batch)


@pytest.mark.gpu
def test_boxes_far_smaller_than_a_pixel_are_suppressed_as_large_ones_are():
    boxes, scores = crowd(0, 1, 129, 4, 1000)
    ((rows, found),) = assert_greedy(boxes / 1024, scores, [{"conf": 0.25, "iou": 0.5, "max_det": 300}])
    assert len(rows) < found


@pytest.mark.gpu
def test_small_rotated_boxes_are_suppressed_as_large_ones_are():
    head = Head("float32", classes=3, bins=0, logits=False, extras=1, rotated=True, direct=True)
    boxes, scores = crowd(0, 1, 129, 20, 1000)
    boxes[..., 2:] += 1
    angles, requests = scores[..., :1] * 3, [{"conf": 0.25, "iou": 0.5, "max_det": 300}]
    (large, found), (small, _) = (
        select(head, boxes * scale, scores, requests, extras=angles)[0] for scale in (16, 1 / 16)
    )
    assert 10 < len(large) < found
    np.testing.assert_array_equal(small[:, 4:], large[:, 4:])


@pytest.mark.gpu
def test_a_side_is_decoded_from_its_own_bins_however_large_they_are():
    """Each side's logits are far from its neighbours', and `exp` of them would overflow or vanish."""
    bins = np.float32([300, -300, 300, -300])[:, None] + 50 * np.eye(16, dtype=np.float32)[[0, 15, 7, 3]]
    scores, grid = np.float32([[[0.9, 0, 0]]]), np.float32([[200, 200, 8]])
    head, request = Head("float32", 3, 16, logits=False), {"conf": 0.25, "iou": 0.5, "max_det": 1}
    ((rows, _),) = select(head, bins.reshape(1, 1, 64), scores, [request], grid)
    np.testing.assert_allclose(rows[:, :4], [[200, 80, 256, 224]], atol=1e-3)


@pytest.mark.gpu
def test_a_long_chain_keeps_every_other_box():
    left = np.arange(1001, dtype=np.float32)
    boxes = np.stack([left, 0 * left, left + 10, 0 * left + 10], axis=1)[None]
    scores = np.pad(1 - left[None, :, None] / 2000, [(0, 0), (0, 0), (0, 2)])
    ((rows, _),) = assert_greedy(boxes, scores, [{"conf": 0.25, "iou": 0.7, "max_det": 1000}])
    assert rows[:, 0].tolist() == list(range(0, 1001, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("anchors", [10_000, 14_000])
def test_the_best_thirty_thousand_take_part_and_the_rest_are_counted(anchors):
    boxes, scores = crowd(0, 1, anchors, 12, 50)
    boxes[..., 2:] += 3  # a box with no area is never suppressed
    request = {"conf": 0, "iou": 0.25, "max_det": 3840, "multi_label": True}
    ((rows, found),) = assert_greedy(boxes, scores + np.float32(0.01), [request])
    assert found == 3 * anchors
    assert len(rows) < 3840  # so every candidate was judged


HEADS = [
    (Head("float16", 80, 16, extras=32), "mask_coefficients"),
    (Head("float32", 1, 16, extras=6, point=3), "keypoints"),
    (Head("float16", 2, 1, extras=4, point=2, direct=True), "keypoints"),
    (Head("float32", 2, 16, extras=1, rotated=True), "angles"),
    (Head("float16", 33, 1, extras=1, rotated=True, direct=True), "angles"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("head", "extra"), HEADS)
def test_heads_decode_as_the_reference_does(head, extra):
    random, anchors = np.random.default_rng(1), 400
    grid = np.hstack([random.uniform(0, 400, (anchors, 2)), random.choice([8, 16], (anchors, 1))]).astype(
        "f4"
    )
    boxes = random.uniform(1, 5, (2, anchors, 4 * head.bins)).astype(head.dtype)
    logits, extras = (
        random.normal(0, 1, (2, anchors, n)).astype(head.dtype) for n in (head.classes, head.extras)
    )
    request = {"conf": 0.3, "iou": 0.5, "max_det": 300, "agnostic": head.classes > 2, "multi_label": False}
    shape = {"keypoints": (-1, head.point), "angles": ()}.get(extra, (-1,))
    operands = (torch.tensor(x).float() for x in (boxes, logits, grid, extras.reshape(2, anchors, *shape)))
    counts, *columns = detect(*operands, **request, max_candidates=anchors, extra=extra, direct=head.direct)
    expected = torch.cat([x.reshape(2, 300, -1) for x in columns], 2)
    results = select(head, boxes, logits, [request] * 2, grid, extras)
    for (rows, found), truth, count in zip(results, expected, counts, strict=True):
        assert 10 < count < found
        np.testing.assert_allclose(rows, truth[:count], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_the_kernels_compile(architecture):
    for launch in selection_steps(HEADS[0][0], 1, 8400, 300)[0][1:]:
        assert compile_source(launch.kernel.source(), architecture).startswith(b"\x7fELF")


@pytest.mark.gpu
def test_a_box_with_a_nan_suppresses_no_other():
    boxes = np.float32([[[np.nan, 0, np.nan, 9], [0, 0, 9, 9], [1, 0, 9, 9], [20, 0, 29, 9]]])
    scores = np.float32([[[0.9, 0, 0], [0.8, 0, 0], [0.7, 0, 0], [0.6, 0, 0]]])
    ((rows, _),) = select(CORNERS, boxes, scores, [{"conf": 0.25, "iou": 0.5, "max_det": 9}])
    assert rows[:, 4].tolist() == scores[0, [0, 1, 3], 0].tolist()
