"""Which of a DETR's boxes verification lets differ."""

import numpy as np
import pytest

from trtbuild import BuildOptions
from trtbuild.quality.verification.compare import Comparison, failures
from trtbuild.quality.verification.decoded import idle_slack


@pytest.mark.parametrize(
    ("moved", "by", "passes"),
    [(slice(10, 15), 2, True), (slice(10, 16), 2, False), ([0], 2, False), ([10], np.nan, False)],
    ids=["five idle", "six idle", "one with an object", "not finite"],
)
def test_only_a_few_queries_that_see_nothing_may_move(moved, by, passes):
    truth, logits = np.random.default_rng(0).random((1, 100, 4)), np.full((1, 100, 3), -9.0)
    logits[0, 0, 1] = -4  # a score of 0.018
    found = truth.copy()
    found[0, moved] += by
    comparison = Comparison(BuildOptions(), "fp16")
    comparison.add_tensor("boxes", found, truth, idle_slack(found, truth, logits))
    assert (not failures(comparison.checks())) == passes
