"""The front end's parts, with no server."""

import asyncio
import json
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_of

from trtbuild import InputError
from trtbuild.runtime.batching import Client
from trtbuild_api.output import one_line, say
from trtbuild_api.service import observe
from trtbuild_api.service.inference import arrays, resolver
from trtbuild_api.service.inference.oip import NO_BYTES, encode_response, parse_request
from trtbuild_api.service.inference.semaphore import FairSemaphore
from trtbuild_api.service.problems import NotFoundError, UnavailableError

MANIFEST = SimpleNamespace(inputs=[SimpleNamespace(name="x", dtype="float32")], outputs=[])


def parsed(data, shape, **more):
    head = json.dumps(more | {"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": 0}]})
    body = head.replace('"data": 0}]', f'"data": {data}}}]').encode()
    return parse_request(body, NO_BYTES, MANIFEST)[1]["x"]


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(arrays, "_PIECE_BYTES", 5)
    monkeypatch.setattr(arrays, "_PIECE_VALUES", 2)


@settings(max_examples=60)
@given(
    arrays_of.arrays(np.float32, arrays_of.array_shapes(max_dims=4, max_side=3)), st.sampled_from([None, 1])
)
def test_an_array_read_in_pieces_is_the_array(array, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "_PIECE_BYTES", 5)
        for data in (array.tolist(), array.ravel().tolist()):
            got = parsed(json.dumps(data, indent=indent), array.shape, id='"data": [7]}')
            np.testing.assert_array_equal(got, array, strict=True)


@pytest.mark.parametrize(
    "data",
    [
        *("[[1,2],3,4]", "[1,2,[3,4]]", "[[1],[2,3,4]]", "[[1,2,3],[4]]", "[[[1,2]],[3,4]]", "[[1,2][3,4]]"),
        *(
            "[1,2,3,4,]",
            "[1,2,,3,4]",
            "[[1,2],[3,4]",
            "[1,2,3,4]]",
            "[1,2,3,null]",
            '[1,2,3,"4"]',
            "[1,2,3,{}]",
        ),
        *(
            "[[1,2],3[,4]]",
            "[[1,]2,[3,4]]",
            "0",
            '"1234"',
            "[]",
            "[[],[],[],[]]",
            "[" * 999 + "1,2,3,4" + "]" * 999,
        ),
    ],
    ids=lambda data: data[:20],
)
def test_what_is_not_an_even_array_of_numbers_is_refused(data, small_pieces):
    with pytest.raises(InputError):
        parsed(data, [4])


def test_an_answer_written_in_pieces_is_the_array(small_pieces):
    y = np.arange(7, dtype=np.float32) / 3
    body, _ = encode_response(b'{"a":1', 'é"', {"y": False}, {"y": y})
    output = {"name": "y", "datatype": "FP32", "shape": [7], "data": y.tolist()}
    assert json.loads(body) == {"a": 1, "id": 'é"', "outputs": [output]}


def test_json_tensors_take_memory_in_proportion_to_the_tensor():
    count = 500_000
    head = b'{"inputs":[{"name":"x","datatype":"FP32","shape":[%d],"data":[' % count
    body = head + b"0.5," * (count - 1) + b"0.5]}]}"
    assert peak_bytes(lambda: parse_request(body, NO_BYTES, MANIFEST)) < 2 * 4 * count


@pytest.mark.parametrize("item", [b"0.5", b"{}", b'{"data":[1]}', b"[]"])
def test_mistaken_json_is_refused_without_parsing_it(item):
    body = b'{"inputs": [' + b",".join([item] * (6_000_000 // len(item))) + b"]}"

    def refuse():
        with pytest.raises(InputError, match="Not an inference request"):
            parse_request(body, NO_BYTES, MANIFEST)

    assert peak_bytes(refuse) < len(body)


def test_a_small_request_goes_before_the_rest_of_a_large_one():
    async def scenario():
        turns, order, greedy = FairSemaphore(100), [], Client()

        async def use(label, amount, client):
            await turns.take(amount, client)
            order.append(label)
            await asyncio.sleep(0)
            turns.give_back(amount)

        tasks = [asyncio.create_task(use(n, 150, greedy)) for n in range(5)]
        tasks += [
            asyncio.create_task(use(label, size, Client())) for label, size in [("same", 150), ("tiny", 1)]
        ]
        await asyncio.sleep(0)
        tasks[2].cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        return order

    assert asyncio.run(scenario()) == [0, "tiny", 1, "same", 3, 4]


def test_a_loaded_engine_answers_while_the_database_hangs_and_follows_it_afterwards(monkeypatch):
    monkeypatch.setattr(resolver, "_PATIENCE_SECONDS", 0.01)
    old, new = (SimpleNamespace(id=name, manifest=SimpleNamespace(targets=())) for name in ("old", "new"))

    async def scenario():
        answers, missing = asyncio.Queue(), []

        async def engines_of(_):
            if isinstance(answer := await answers.get(), Exception):
                raise answer
            return [answer]

        catalog = SimpleNamespace(revision=0, engines_of=engines_of)
        names = resolver.Resolver(catalog, [], lambda _: True, missing.append)
        answers.put_nowait(old)
        assert await names.resolve("live") is old
        catalog.revision += 1
        assert [await names.resolve("live") for _ in range(3)] == [old] * 3
        answers.put_nowait(new)  # one lookup served all three
        while await names.resolve("live") is not new:
            await asyncio.sleep(0)
        monkeypatch.setattr(resolver, "_PATIENCE_SECONDS", 60)
        catalog.revision += 1
        answers.put_nowait(UnavailableError())
        assert await names.resolve("live") is new
        catalog.revision += 1
        answers.put_nowait(NotFoundError())
        with pytest.raises(NotFoundError):
            await names.resolve("live")
        assert missing == ["live"]

    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_names_in_metrics_are_bounded():
    timers = observe.NameTimers(2)
    for name in "abcdab":
        timers.observe(name, 299, 0.1)

    def count(name):
        labels = {"name": name, "status": "299"}
        return observe.REGISTRY.get_sample_value("trtbuild_inference_seconds_count", labels)

    assert [count(name) for name in ("a", "b", "c", "(other)")] == [2, 2, None, 2]


def test_a_name_cannot_forge_a_line(capsys):
    name = "a\nb\rc\x1b[2J\x85\u2028\u202e猫"
    say(f"class {one_line(name)}")
    assert capsys.readouterr().out == "class a\\nb\\rc\\x1b[2J\\x85\\u2028\\u202e猫\n"
