"""Selection on the CPU against the kernels' own source."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.plugins import test_selection as kernels
from trtbuild.core.bundle.head import HEAD_TENSORS
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.selection.cpu import select
from trtbuild_plugins.selection import MOST_CANDIDATES

pytestmark = pytest.mark.gpu


def assert_same(head, tensors, requests, most=MOST_CANDIDATES, tolerance=0):
    wanted = [Thresholds(**request) for request in requests]
    found = select(head, dict(zip(HEAD_TENSORS, tensors, strict=False)), wanted, most)
    expected = kernels.select(head, *tensors[:2], requests, *tensors[2:], most=most)
    for ours, (rows, candidates) in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.rows, rows, rtol=tolerance, atol=10 * tolerance, strict=True)
        assert ours.candidates == candidates


@settings(max_examples=40)
@given(
    st.integers(0, 1000),
    st.sampled_from([1, 256, 257, 700]),
    st.sampled_from([4, 40]),
    st.sampled_from([4, 1000]),
    st.sampled_from([1, 100, MOST_CANDIDATES]),
    st.lists(kernels.REQUESTS, min_size=1, max_size=3),
)
def test_corners_and_probabilities_give_the_same_bits(seed, anchors, side, levels, most, requests):
    assert_same(kernels.CORNERS, kernels.crowd(seed, len(requests), anchors, side, levels), requests, most)


@pytest.mark.parametrize("head", [head for head, _ in kernels.HEADS], ids=str)
def test_heads_decode_alike(head):
    random, anchors = np.random.default_rng(2), 700
    grid = np.hstack([random.uniform(0, 300, (anchors, 2)), random.choice([8, 16], (anchors, 1))]).astype(
        "f4"
    )
    boxes = random.uniform(1, 5, (2, anchors, 4 * head.bins)).astype(head.dtype)
    logits, extras = (
        random.normal(0, 1, (2, anchors, n)).astype(head.dtype) for n in (head.classes, head.extras)
    )
    requests = [
        {"conf": 0.1, "iou": 0.4, "max_det": 300, "agnostic": True},
        {"conf": 0.3, "iou": 0.6, "max_det": 400, "multi_label": True},
    ]
    assert_same(head, (boxes, logits, grid, extras), requests, tolerance=1e-5)
