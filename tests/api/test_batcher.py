import asyncio
import threading

import pytest

import trtbuild
from tests.support.graphs import document, node, read
from trtbuild.builder.passes.pipeline import for_tensorrt
from trtbuild.builder.passes.rows import rows_are_independent
from trtbuild.runtime.batcher import Batcher, Job
from trtbuild_api.service.inference.batcher import LoopBatcher


def batches_for(scenario):
    """Holds the worker on a first, lone item while `scenario` queues more. Returns the batches and the outcomes."""
    seen, started, release = [], threading.Event(), threading.Event()

    def run(kind, payloads):
        seen.append(payloads)
        started.set()
        release.wait()
        if "bad" in payloads:
            raise trtbuild.InputError("bad")
        return [payload.upper() for payload in payloads]

    async def main():
        batcher = LoopBatcher(workers := Batcher([run], max_rows=4))
        first = batcher.submit("k", "lone", 1)
        assert await asyncio.to_thread(started.wait, 60)
        futures = scenario(batcher)
        await asyncio.sleep(0)
        release.set()
        outcomes = await asyncio.gather(first, *futures, return_exceptions=True)
        workers.close()
        return outcomes[1:]

    outcomes = asyncio.run(main())
    assert seen[0] == ["lone"]
    return seen[1:], outcomes


def test_waiting_items_share_batches_by_kind_and_room():
    items = [("k", "a", 2), ("other", "b", 1), ("k", "c", 3), ("k", "d", 2), ("k", "e", 1)]
    batches, outcomes = batches_for(lambda batcher: [batcher.submit(*item) for item in items])
    assert (batches, outcomes) == ([["a", "d"], ["b"], ["c", "e"]], list("ABCDE"))


def test_a_cancelled_item_never_runs():
    def scenario(batcher):
        batcher.submit("k", "gone", 1).cancel()
        return [batcher.submit("k", "a", 1)]

    assert batches_for(scenario) == ([["a"]], ["A"])


def test_one_bad_item_leaves_its_batch_unharmed():
    _, outcomes = batches_for(
        lambda batcher: [batcher.submit("k", payload, 1) for payload in ("a", "bad", "c")]
    )
    assert (outcomes[0], type(outcomes[1]), outcomes[2]) == ("A", trtbuild.InputError, "C")


def test_a_thread_and_the_event_loop_share_a_batch():
    job = Job("k", "thread", 1)

    def scenario(batcher):
        batcher._batcher.submit(job)
        return [batcher.submit("k", "loop", 1)]

    assert batches_for(scenario) == ([["thread", "loop"]], ["LOOP"])
    assert job.future.result(60) == "THREAD"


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
