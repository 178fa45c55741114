"""`Model.stream` on files and iterables."""

import gc
import itertools
import re
import sys
import threading

import numpy as np
import pytest

import trtbuild
from tests.support import videos
from tests.support.server import wait_for
from trtbuild import InputError


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "clip.mp4"
    return videos.write(path, videos.moving(14), options={"movflags": "faststart"})


def assert_same(streamed, predicted):
    for ours, theirs in zip(streamed, predicted, strict=True):
        assert ours.labels.tolist() == theirs.labels.tolist() and len(ours)
        # A frame may be in a batch of another size.
        np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=1e-3)
        np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-5)


def our_threads():
    """Those that read. A session's own stay, idle, until its model goes."""
    return [x for x in threading.enumerate() if re.match("trtbuild-(?!run|decode)", x.name)]


@pytest.mark.parametrize("keywords", [{}, {"classes": "square", "conf": 0.3}, {"tile": 96, "overlap": 0.5}])
def test_results_equal_predict_on_the_frames(model, clip, keywords):
    count = 2 if "tile" in keywords else 14
    results, frames = zip(
        *itertools.islice(model.stream(clip, with_frames=True, **keywords), count), strict=True
    )
    np.testing.assert_array_equal(frames, videos.read(clip)[:count])
    assert_same(results, model.predict(frames, **keywords))
    assert [(x.frame, x.time, x.dropped, x.track_ids) for x in results] == [
        (n, n / 25, 0, None) for n in range(count)
    ]


@pytest.mark.gpu
def test_results_equal_predict_on_a_gpu(bundle, clip):
    with trtbuild.load(bundle, "cuda") as model:
        frames = videos.read(clip)[:3]
        results = list(model.stream({"a": frames, "b": frames[::-1]}, track=True))
        for key, expected in (("a", model.predict(frames)), ("b", model.predict(frames[::-1]))):
            for ours, theirs in zip((x for x in results if x.source == key), expected, strict=True):
                assert sorted(ours.labels) == sorted(theirs.labels) == sorted(ours.track_ids - 1)
                np.testing.assert_allclose(np.sort(ours.boxes, 0), np.sort(theirs.boxes, 0), atol=0.5)


@pytest.mark.parametrize("keywords, last", [({}, [1]), ({"conf": 0.25}, [])])
def test_a_weak_detection_is_reported_only_if_it_continues_a_track(model, keywords, last):
    clear, faint = videos.fading(model)
    results = model.stream([faint, clear, clear, faint], track=True, **keywords)
    assert [x.track_ids.tolist() for x in results] == [[], [-1], [1], last]


def test_an_iterable_may_refill_one_buffer(model):
    frames, buffer = list(videos.moving(9)), np.empty((videos.HEIGHT, videos.WIDTH, 3), np.uint8)

    def refilling():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    assert_same(model.stream(refilling()), model.predict(frames))


def test_sources_share_batches_and_keep_their_own_ids(model, monkeypatch):
    runner, sizes = model._session.runner, []
    run = runner.predict

    def recording(jobs, *rest):
        if not sizes:
            wait_for(lambda: len(jobs) + len(model._session.queue) == 5)
        sizes.append(len(jobs))
        return run(jobs, *rest)

    monkeypatch.setattr(runner, "predict", recording)
    scenes = {"a": (0,), "b": (1, 1), "c": (0, 1), "d": (1,), "e": (0, 0)}
    results = list(
        model.stream({key: videos.moving(4, shapes) for key, shapes in scenes.items()}, track=True)
    )
    assert max(sizes) > 2  # more than one source may have waiting
    for key, shapes in scenes.items():
        own = [x for x in results if x.source == key]
        assert [x.frame for x in own] == [0, 1, 2, 3]
        assert {tuple(x.labels[x.boxes[:, 0].argsort()]) for x in own} == {shapes}
        (ids,) = {tuple(x.track_ids[x.boxes[:, 0].argsort()]) for x in own}
        assert sorted(ids) == list(range(1, len(shapes) + 1))


def test_a_stalled_or_broken_source_holds_up_no_other(model, clip, tmp_path):
    (cut := tmp_path / "cut.mp4").write_bytes(clip.read_bytes()[:-150])
    go_on, counts = threading.Event(), [0, 0, 0]

    def stalled():
        assert go_on.wait(60)
        yield from videos.moving(1)

    with pytest.raises(InputError, match=r"1: .*cut\.mp4 is truncated"):
        for result in model.stream([stalled(), cut, clip]):
            counts[result.source] += 1
            if counts[2] == 14:
                go_on.set()
    assert counts[0] == 1 and 0 < counts[1] < 14 and counts[2] == 14


def test_leaving_early_stops_the_reading(model):
    endless = (frame for frame in itertools.cycle(videos.moving(2)))
    for _ in model.stream(endless):
        break
    wait_for(lambda: not our_threads())


def test_mistakes_are_named(model, clip, monkeypatch):
    frame = next(videos.moving(1))
    with pytest.raises(InputError, match="For one image, use predict"):
        model.stream(frame)
    with pytest.raises(InputError, match="not one of the model's class names"):
        model.stream(clip, classes="dog")
    with pytest.raises(InputError, match="Frame 1 is float64"):
        list(model.stream([frame, frame / 255]))
    with pytest.raises(ZeroDivisionError):
        list(model.stream(1 / 0 for _ in "a"))
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.setitem(sys.modules, "lap", None)
    for source, track in ((clip, False), ([frame], True)):
        with pytest.raises(InputError, match=r"pip install 'trtbuild\[video\]'"):
            model.stream(source, track=track)
    assert len(list(model.stream([frame]))) == 1


def test_memory_is_flat_over_10000_frames(model, full, tmp_path):
    if not full:
        pytest.skip("needs --full")
    import psutil

    # Shapes come and go, so that tracks start and end all the time.
    scenes = itertools.cycle([(0, 1, 0), (), (1,), ()])
    path = videos.write(
        tmp_path / "long.mp4", (x for _ in range(250) for x in videos.moving(40, next(scenes)))
    )
    gc.collect()
    sizes, last_id = {}, 0
    for result in model.stream(path, track=True):
        last_id = max([last_id, *result.track_ids])
        if result.frame % 1000 == 999:
            sizes[result.frame + 1] = psutil.Process().memory_info().rss, sys.getallocatedblocks()
    print(sizes)
    assert last_id > 200
    assert sizes[10_000][0] - sizes[2000][0] < 8 << 20  # the frames between them are 350 MiB
    assert sizes[10_000][1] - sizes[2000][1] < 4000  # half an object for each frame
