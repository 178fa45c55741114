"""A session's queue: who shares a batch, and whose turn it is."""

import threading

import pytest

import trtbuild
from tests.support.graphs import document, node, read
from trtbuild.builder.passes.pipeline import for_tensorrt
from trtbuild.builder.passes.rows import rows_are_independent
from trtbuild.runtime.batching import Batcher, Client, Job


def batches_for(*items):
    """Each item is a kind, a payload, its rows and perhaps a client. They queue up behind a first, lone job."""
    seen, outcomes, started, release = [], {}, threading.Event(), threading.Event()

    def run(kind, payloads):
        seen.append(payloads)
        started.set()
        assert release.wait(60)
        if "bad" in payloads:
            raise trtbuild.InputError("bad")
        return [payload.upper() for payload in payloads]

    def job(kind, payload, rows, client=None):
        return Job(
            kind, payload, rows, lambda x: outcomes.update({payload: x}), lambda: payload == "gone", client
        )

    batcher = Batcher(run, slots=1, most_rows=4)
    batcher.submit(job("k", "lone", 1))
    assert started.wait(60)
    batcher.submit(*(job(*item) for item in items))
    release.set()
    batcher.close()
    assert (seen.pop(0), outcomes.pop("lone")) == (["lone"], "LONE")
    return seen, outcomes


def test_waiting_jobs_share_batches_by_kind_and_room():
    batches, outcomes = batches_for(
        ("k", "a", 1), ("other", "b", 1), ("k", "c", 2), ("k", "d", 2), ("k", "e", 2)
    )
    assert (batches, outcomes) == ([["a", "c"], ["b"], ["d", "e"]], {x: x.upper() for x in "abcde"})


def test_a_client_with_many_tiles_holds_up_no_other():
    greedy = Client()
    batches, _ = batches_for(*(("k", f"tiles {i}", 4, greedy) for i in range(3)), ("k", "late", 4, Client()))
    assert batches == [["tiles 0"], ["late"], ["tiles 1"], ["tiles 2"]]


def test_a_cancelled_job_never_runs():
    assert batches_for(("k", "gone", 1), ("k", "a", 1)) == ([["a"]], {"a": "A"})


def test_one_bad_job_leaves_its_batch_unharmed():
    _, outcomes = batches_for(*(("k", payload, 1) for payload in ("a", "bad", "c")))
    assert (outcomes["a"], type(outcomes["bad"]), outcomes["c"]) == ("A", trtbuild.InputError, "C")


@pytest.mark.parametrize(
    "nodes, independent",
    [
        ([node("softmax", "x", axis=1)], True),
        ([node("Stack", "x x", axis=1)], True),
        ([node("softmax", "x", axis=0)], False),
        ([node("cumsum", "x", axis=0)], False),
        ([node("reduce_max", "x", "m", axis=0), node("sub", "x m")], False),
        ([node("transpose", "x", "t", order=[1, 0]), node("matmul", "x t")], False),
        ([node("Size", "x", "n"), node("cast", "n", "f", dtype="float32"), node("mul", "x f")], False),
        (
            [node("positions", "x", "p", axis=0), node("unsqueeze", "p", "q", axis=1), node("add", "x q")],
            False,
        ),
    ],
    ids=range(8),
)
def test_requests_share_a_batch_only_where_rows_are_independent(nodes, independent):
    source = read(document({"x": [-1, 4]}, *nodes), max_batch=4)
    assert rows_are_independent(for_tensorrt(source.graph, source.options)) == independent


def test_a_detector_is_batchable(bundle):
    assert bundle.manifest.batchable
