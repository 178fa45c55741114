"""Looking at a result: zoom, crowds, tiles, videos, and controls that stay where they are."""

import base64
import io
import json
import re
from fractions import Fraction

import cv2
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.api.page.visitor import (
    DESKTOP,
    PATIENCE_MS,
    PHONE,
    PHOTO,
    RECTANGLES,
    assert_boxes_frame_the_shapes,
    assert_revealed,
    boxes_drawn,
    drop,
    press,
    screenshot,
    visit,
)
from tests.support import shapes, videos
from tests.support.server import assert_problem, wait_for

FRAMES = 8
SWEEP = [np.roll(next(videos.moving(1, shapes=[0])), 14 * number, axis=1) for number in range(FRAMES)]


@pytest.fixture(scope="module")
def engine(stock):
    return stock.engine()


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    whole = videos.write(folder / "whole.mp4", SWEEP, options={"movflags": "faststart"}, key_every=1)
    (folder / "cut.mp4").write_bytes(whole.read_bytes()[:-1200])
    late = videos.write(folder / "late.mp4", SWEEP, times=[1400 + 200 * number for number in range(FRAMES)])
    (folder / "no-index.mp4").write_bytes(late.read_bytes()[:1500])
    videos.write(
        folder / "hevc.mp4", SWEEP, codec="hevc", settings={"x265-params": "log-level=none:pools=none"}
    )
    return folder


def rectangles(page, selector):
    return np.array(page.locator(selector).evaluate_all(RECTANGLES)).reshape(-1, 4)


def seek(page, number):
    page.locator("#position").fill(str(number))
    expect(page.locator("#position")).to_have_attribute("aria-valuetext", re.compile(f"^Frame {number},"))


def assert_box_is_on_the_circle(page, number):
    """By the screen's own pixels, so whatever frame is really showing."""
    page.locator("#viewer").scroll_into_view_if_needed()
    shown = Image.open(io.BytesIO(page.locator("#image").screenshot()))
    pixels = np.asarray(shown.convert("RGB").resize((videos.WIDTH, videos.HEIGHT)), int)
    circle = np.nonzero(np.abs(pixels - videos.COLOURS[0]).sum(axis=2) < 80)[1].mean()
    (box,) = boxes_drawn(page, videos.WIDTH)
    assert abs(circle - (28 + 14 * number)) < 2 and abs(box[::2].mean() - circle) < 4


def test_zoom_and_pan_by_mouse_keyboard_and_touch(browser, server, engine, width):
    def assert_zoom(times):
        wait_for(lambda: abs(np.ptp(rectangles(page, "#image")[0, ::2]) / np.ptp(fitted[::2]) - times) < 0.01)
        assert_boxes_frame_the_shapes(page, shapes.NAMES)
        return rectangles(page, "#image")[0]

    def touch(kind, *xs):
        points = [{"x": at, "y": y, "id": finger} for finger, at in enumerate(xs)]
        session.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})

    with visit(browser, server, engine=engine, width=width) as page:
        page.locator("#photo").set_input_files(PHOTO)
        assert_boxes_frame_the_shapes(page, shapes.NAMES)
        assert_revealed(page.locator("#viewer"))
        (fitted,) = rectangles(page, "#image")
        x, y = np.round(fitted[:2] + 0.45 * (fitted[2:] - fitted[:2])).tolist()

        page.mouse.dblclick(x, y)
        zoomed = assert_zoom(2)
        np.testing.assert_allclose(zoomed, 2 * fitted - [x, y, x, y], atol=1)  # about the pointer
        page.mouse.down()
        page.mouse.move(x - 30, y + 20)
        page.mouse.up()
        np.testing.assert_allclose(assert_zoom(2) - zoomed, [-30, 20] * 2, atol=1)
        page.mouse.wheel(0, -100)
        assert_zoom(2**1.5)
        press(page, "Fit")
        np.testing.assert_allclose(assert_zoom(1), fitted, atol=1)

        page.locator("#viewer").press("+")
        zoomed = assert_zoom(2)
        page.keyboard.press("ArrowRight")
        np.testing.assert_allclose(assert_zoom(2) - zoomed, [-60, 0] * 2, atol=1)
        page.keyboard.press("0")
        assert_zoom(1)

        session = page.context.new_cdp_session(page)
        session.send("Emulation.setTouchEmulationEnabled", {"enabled": True, "maxTouchPoints": 2})
        touch("Start", x - 20, x + 20)
        touch("Move", x - 60, x + 60)
        touch("End")
        zoomed = assert_zoom(3)
        touch("Start", x)
        touch("Move", x - 50)
        touch("End")
        wait_for(lambda: abs(assert_zoom(3)[0] - zoomed[0] + 50) < 1)


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    """6000 by 4000, with 600 shapes that are 4 pixels across at the engine's size."""
    picture = np.full((4000, 6000, 3), (120, 170, 120), np.uint8)
    for number, (row, column) in enumerate(np.ndindex(20, 30)):
        x, y, colour = 100 + 200 * column, 100 + 200 * row, videos.COLOURS[number % 3]
        if (row + column) % 2:
            cv2.circle(picture, (x, y), 66, colour, cv2.FILLED)
        else:
            cv2.rectangle(picture, (x - 62, y - 62), (x + 62, y + 62), colour, cv2.FILLED)
    cv2.imwrite(str(path := tmp_path_factory.mktemp("crowd") / "crowd.jpg"), picture[..., ::-1])
    return path


def test_a_large_photo_is_offered_tiles_and_its_crowd_can_be_read(browser, server, engine, crowd):
    def readable_captions():
        captions, (frame,) = rectangles(page, "#captions span"), rectangles(page, "#viewer")
        shared = np.minimum(captions[:, None, 2:], captions[:, 2:]) - np.maximum(
            captions[:, None, :2], captions[:, :2]
        )
        assert (shared > 1).all(axis=2).sum() == len(captions)  # each overlaps only itself
        assert (captions[:, 2:] - captions[:, :2]).prod(axis=1).sum() < 0.2 * (frame[2:] - frame[:2]).prod()
        return len(captions)

    with visit(browser, server, engine=engine, width=PHONE) as page:
        page.locator("#photo").set_input_files(crowd)
        expect(page.locator("#tile-offer")).to_contain_text("6000×4000")
        expect(page.locator("#use-tiles")).to_be_in_viewport()
        assert page.locator("#outlines polygon").count() < 20
        screenshot(page, "offer")
        press(page, "Run on tiles")
        expect(page.locator("#detections li")).to_contain_text([re.compile(r" × \d{3}")] * 2)
        expect(page.locator("#tile-offer")).to_be_hidden()
        expect(page.locator("#curl")).to_contain_text("tile=608")

        for width in (DESKTOP, PHONE):  # one run serves both
            page.set_viewport_size({"width": width, "height": 720})
            press(page, "Zoom in")
            press(page, "Fit")
            expect(page.locator("#viewer-hint")).to_contain_text("Zoom in")
            assert readable_captions() < 20
            page.locator("#stage").scroll_into_view_if_needed()
            box = min(rectangles(page, "#outlines polygon"), key=lambda x: x[2] - x[0])
            page.mouse.move(box[::2].mean(), box[1::2].mean())
            expect(page.locator("#captions .pointed")).to_have_count(1)
            screenshot(page, "crowd")
            for _ in range(3):
                press(page, "Zoom in")
            assert readable_captions() > 3
            screenshot(page, "crowd-zoomed")


def test_a_videos_boxes_are_in_step_whatever_its_clock_or_codec(browser, server, engine, clips, width):
    with visit(browser, server, engine=engine, width=width) as page:
        for name in ("late.mp4", "hevc.mp4"):
            page.locator("#photo").set_input_files(clips / name)
            expect(page.locator("#predict-status")).to_contain_text(f"Ran {FRAMES} frames on the CPU")
            page.wait_for_function(
                "() => document.getElementById('position').value > 1"
            )  # it plays by itself
            press(page, "Pause")
            for number in (FRAMES - 1, 0):
                seek(page, number)
                assert_box_is_on_the_circle(page, number)
            expect(page.locator("#clock")).to_have_text("0.00 s")
            screenshot(page, "video")


def test_a_truncated_video_is_called_that(browser, server, engine, clips, width):
    with visit(browser, server, engine=engine, width=width, refusals=["422"]) as page:
        page.locator("#photo").set_input_files(clips / "no-index.mp4")
        expect(page.locator("#predict-error")).to_contain_text(
            re.compile("^no-index.mp4 .* truncated and has lost its index")
        )
        assert_revealed(page.locator("#predict-error"))
        page.locator("#photo").set_input_files(clips / "cut.mp4")
        expect(page.locator("#result-notes li")).to_contain_text(["truncated or damaged"])
        expect(page.locator("#result-notes li")).to_be_in_viewport()
        seek(page, 1)
        assert_box_is_on_the_circle(page, 1)


def test_a_video_can_be_dropped_on_the_image_while_tiles_are_set(browser, server, engine, clips, width):
    with visit(browser, server, engine=engine, width=width) as page:
        page.get_by_label("Tile size").fill("128")
        page.locator("#photo").set_input_files(PHOTO | {"buffer": shapes.encode(SWEEP[0])})
        expect(page.locator("#predict-status")).to_contain_text("found")
        drop(page, "#image", clips / "whole.mp4")
        expect(page.locator("#predict-status")).to_contain_text(f"Ran {FRAMES} frames")
        expect(page.locator("#curl")).to_contain_text(re.compile(r"-N .*'@whole\.mp4' .*/video\?tile=128'"))


def test_a_video_keeps_its_place_and_forty_presses_make_one_request(browser, server, engine, clips, width):
    # The test turns the clock, so that a busy machine cannot put a pause between two presses.
    with browser.browser.new_context() as window:
        window.set_default_timeout(PATIENCE_MS)
        window.clock.install()
        with visit(window, server, engine=engine, width=width) as page:
            page.locator("#photo").set_input_files(clips / "late.mp4")
            expect(page.locator("#predict-status")).to_contain_text("Ran")
            seek(page, 5)
            page.get_by_label("Track objects").check()
            expect(page.locator("#captions span")).to_contain_text(["#"])
            expect(page.locator("#predict-status")).to_contain_text("Ran")

            posted = []
            page.on("request", lambda request: request.method == "POST" and posted.append(request.url))
            window.clock.pause_at(page.evaluate("Date.now()") / 1000 + 30)
            page.locator("#try-conf").focus()
            for _ in range(40):
                page.keyboard.press("ArrowRight")
                window.clock.run_for(200)
            with page.expect_response("**/video?*"):
                window.clock.resume()
            expect(page.locator("#predict-status")).to_contain_text("Ran")
            assert posted == [f"{server.url}/v1/engines/{engine}/video?conf=0.65&track=true"]
            expect(page.locator("#clock")).to_have_text("1.00 s")
            expect(page.locator("#outlines polygon")).to_have_count(1)
            assert_box_is_on_the_circle(page, 5)


def test_controls_stay_put_when_a_result_arrives(browser, server, engine, clips, each_width):
    def places():
        return rectangles(page, "#choose-photo, #zoom-fit, #try-conf, #try-tile, #reset, #copy") - rectangles(
            page, "#try-title"
        )

    tall = PHOTO | {
        "name": "a long name " * 9,
        "buffer": shapes.encode(shapes.scene(1, 1400, 500)[0], "JPEG"),
    }
    with visit(browser, server, engine=engine, width=each_width, refusals=["422"]) as page:
        before = places()
        screenshot(page, "empty", is_whole=True)
        for file, outcome in [
            (PHOTO, "4 found"),
            (tall, "Run on tiles"),
            (clips / "cut.mp4", "truncated"),
            (PHOTO | {"buffer": b"text"}, "scene.png is not"),
        ]:
            page.locator("#photo").set_input_files(file)
            expect(page.locator("#outcome")).to_contain_text(outcome, use_inner_text=True)
            np.testing.assert_allclose(places(), before, atol=0.5)


def test_the_server_gives_a_videos_frames_upright_and_at_their_shape(server, tmp_path):
    large = [cv2.resize(picture, (1600, 960)) for picture in SWEEP[:2]]
    clip = videos.write(tmp_path / "a.mp4", large, turn=(90, False, False), sample_aspect_ratio=Fraction(2))
    *frames, last = map(
        json.loads, server.http.post("/v1/videos/decode", content=clip.read_bytes()).iter_lines()
    )
    assert [(x["frame"], x["time"]) for x in frames] == [(0, 0), (1, 0.04)] and last == {
        "done": True,
        "frames": 2,
    }
    image = Image.open(io.BytesIO(base64.b64decode(frames[1]["jpeg"])))
    assert image.size == (384, 1280)
    assert np.abs(np.asarray(image, int) - cv2.resize(np.rot90(large[1]), image.size)).mean() < 5
    assert_problem(server.http.post("/v1/videos/decode", content=b"text"), 422, "not an MP4")

    longer = videos.write(tmp_path / "b.mp4", videos.moving(FRAMES + 1)).read_bytes()
    *frames, last = map(json.loads, server.http.post("/v1/videos/decode", content=longer).iter_lines())
    assert len(frames) == FRAMES and last["status"] == 413 and "TRTBUILD_MAX_VIDEO_FRAMES" in last["error"]
