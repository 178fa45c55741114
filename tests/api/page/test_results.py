"""Images and video on the page, with their results."""

import base64
import io
import json

import av
import numpy as np
from PIL import Image
from playwright.sync_api import expect

from tests.api.page import visitor
from tests.api.page.visitor import PHOTO, assert_boxes_frame_the_shapes, press, screenshot, visit
from tests.support import shapes
from tests.support.outputs import PICTURE, model_for
from tests.support.server import wait_for
from trtbuild.core.images.decode import read_image
from trtbuild.core.tasks import TASKS

MARKUP = ["<img src=x onerror=document.title=1>", "<b>" + "w" * 90, "</li><script>document.title=2</script>"]


def test_class_names_stay_text_and_fit_a_phone(browser, server, stock):
    with visit(browser, server, engine=stock.engine("n" * 64, "<b>" * 30, names=MARKUP), width=360) as page:
        page.locator("#photo").set_input_files(PHOTO)
        assert_boxes_frame_the_shapes(page, MARKUP)
        captions = page.locator("#detections li").all_text_contents()
        assert {text.rpartition(" ")[0] for text in captions} == {*MARKUP}
        assert page.locator("main :is(img, b, script)").count() == 1  # the photo
        assert page.title() == "trtbuild"
        screenshot(page, "phone.png")
        page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_image_is_shown_as_the_server_decoded_it(browser, server, stock):
    upright, exif = Image.fromarray(visitor.PICTURE), Image.Exif()
    exif[0x112] = 6
    sideways = upright.transpose(Image.Transpose.ROTATE_90)
    files = {
        "sideways.webp": shapes.encode(sideways, "WEBP", exif=exif, quality=95, method=0),
        "pages.tif": shapes.encode(upright, "TIFF", save_all=True, append_images=[sideways]),
    }
    with visit(browser, server, engine=stock.engine()) as page:
        for name, content in files.items():
            page.locator("#photo").set_input_files({"name": name, "mimeType": "", "buffer": content})
            assert_boxes_frame_the_shapes(page, shapes.NAMES)
            shown = Image.open(io.BytesIO(page.locator("#image").screenshot())).convert("RGB")
            assert np.abs(np.asarray(shown.resize(upright.size), int) - visitor.PICTURE).mean() < 10
        expect(page.locator("#result-notes")).to_contain_text("only the first")


def test_thresholds_move_the_result_as_far_as_the_engine_allows(browser, server, stock):
    files = {name: file for name, file in stock.manifest["files"].items() if name != "head.engine"}
    engine, built_in = stock.engine(), stock.engine(head_outputs=None, files=files)
    with visit(browser, server, engine=engine) as page:
        page.locator("#photo").set_input_files(PHOTO)
        assert_boxes_frame_the_shapes(page, shapes.NAMES)
        page.locator("#try-conf").fill("0.05")
        page.get_by_role("slider", name="Overlap limit").fill("1")
        (result,) = server.predict(engine, PHOTO["buffer"], conf=0.05, iou=1).json()["results"]
        assert len(result["detections"]) > len(visitor.BOXES)
        expect(page.locator("#boxes div")).to_have_count(len(result["detections"]))
        expect(page.locator("#curl")).to_contain_text("predict?conf=0.05&iou=1'")
        press(page, "Reset to built values")
        assert_boxes_frame_the_shapes(page, shapes.NAMES)
        page.locator("#try-classes").fill("circle")
        page.keyboard.press("Enter")
        expect(page.locator("#detections li")).to_contain_text(["circle"])
        expect(page.locator("#detections li")).to_have_count(1)

        page.locator("#engines").select_option(built_in)
        expect(page.get_by_role("slider", name="Overlap limit")).to_be_hidden()
        expect(page.locator("#try-conf")).to_have_attribute("min", "0.25")


def clip(pictures):
    content = io.BytesIO()
    with av.open(content, "w", "webm") as container:
        stream = container.add_stream("libvpx", rate=3, width=260, height=200, bit_rate=2_000_000)
        for picture in [*(av.VideoFrame.from_ndarray(x, "rgb24") for x in pictures), None]:
            container.mux(stream.encode(picture))
    return {"name": "clip.webm", "mimeType": "video/webm", "buffer": content.getvalue()}


def test_a_video_plays_under_each_frames_own_boxes(browser, server, stock):
    def seek(seconds):
        page.locator("#video").evaluate(
            "(video, time) => { video.pause(); video.currentTime = time; }", seconds
        )

    engine, video = stock.engine(), clip(shapes.scene(seed)[0] for seed in range(3))
    lines = server.http.post(f"/v1/engines/{engine}/video", content=video["buffer"]).text.splitlines()
    captions = [[f"{x['name']} {x['score']:.2f}" for x in json.loads(y)["detections"]] for y in lines[:3]]
    assert len(set(map(tuple, captions))) == 3
    with visit(browser, server, engine=engine) as page:
        page.locator("#photo").set_input_files(video)
        expect(page.locator("#predict-status")).to_contain_text("Ran 3 frames on the CPU")
        expect(page.locator("#video")).to_have_js_property("paused", False)
        for frame in (2, 0, 1):
            seek((frame + 0.5) / 3)
            expect(page.locator("#detections li")).to_have_text(captions[frame])
        screenshot(page, "video.png")

        tracked = json.loads(lines[0])
        tracked["detections"] = [tracked["detections"][0] | {"track_id": 7}]
        damaged = f'{json.dumps(tracked)}\n{{"error": "It is damaged.", "status": 422}}\n'
        page.route("**/video?track=true", lambda route: route.fulfill(body=damaged))
        page.get_by_label("Track objects").check()
        expect(page.locator("#result-notes")).to_contain_text("It is damaged.")
        seek(0)
        expect(page.locator("#boxes span")).to_have_text([f"#7 {captions[0][0]}"])
        seek(0.5)
        expect(page.locator("#boxes span")).to_have_count(0)

        page.locator("#photo").set_input_files(video | {"buffer": b"not a video"})
        expect(page.locator("#predict-error")).to_contain_text("This browser cannot play clip.webm")


def test_the_page_shows_maps_and_vectors(browser, server, stock, bundle):
    def show(task, output):
        result = model_for(task, bundle, {TASKS[task].outputs[0]: np.float32([output])}).predict(PICTURE)[0]
        answer = {"device": task, "results": [result.to_dict()]}
        page.route("**/predict?*", lambda route: route.fulfill(json=answer), times=1)
        page.set_input_files(
            "#photo", {"name": f"{task}.png", "mimeType": "image/png", "buffer": shapes.encode(PICTURE)}
        )
        expect(page.locator("#predict-status")).to_contain_text(f"on {task}")

    def ends():
        pixel = "x => [...document.getElementById('shapes').getContext('2d').getImageData(x, 9, 1, 1).data]"
        return [page.evaluate(pixel, x) for x in (5, 1195)]

    ramp = np.tile(np.linspace(-1, 1, 12), (8, 1))
    with visit(browser, server, engine=stock.engine()) as page:
        show("semantic", [ramp, -ramp])
        wait_for(lambda: ends()[0][3] == 128 and ends()[0] != ends()[1])
        expect(page.locator("#classes li")).to_contain_text(["cat", "dog"])
        show("depth", ramp)
        wait_for(lambda: [np.argmax(x[:3]) for x in ends() if x[3] == 204] == [2, 0])
        expect(page.locator("#detections li")).to_have_text(["depth, -1 (blue) to 1 (red)"])
        show("embedding", [0.25, -2])
        expect(page.locator("#detections li")).to_have_text(["embedding, 2 values: 0.25, -2"])
        assert not np.any(ends())


def test_the_page_shows_every_task(browser, server, stock, bundle):
    def show(task):
        """Which of the image's pixels the canvas covers, for outputs whose shapes are known."""
        answer = {"device": task, "results": [model_for(task, bundle).predict(PICTURE)[0].to_dict()]}
        page.route("**/predict?*", lambda route: route.fulfill(json=answer), times=1)
        page.set_input_files("#photo", photo | {"name": f"{task}.png"})
        expect(page.locator("#predict-status")).to_contain_text(f"on {task}")
        screenshot(page, f"{task}.png")
        encoded = page.evaluate("document.getElementById('shapes').toDataURL()").partition(",")[2]
        return read_image(base64.b64decode(encoded))[2::4, 2::4].any(axis=2)

    photo = {"name": "a.png", "mimeType": "image/png", "buffer": shapes.encode(PICTURE)}
    with visit(browser, server, engine=stock.engine()) as page:
        masks = model_for("segment", bundle).predict(PICTURE)[0].masks
        np.testing.assert_array_equal(show("segment"), masks.any(axis=0))
        pose = show("pose")
        assert pose[50, 55:95].all() and not pose[60:].any()  # an upper arm, and no hidden point
        turned = show("obb")
        assert turned[70, 60] and not turned[74, 26]
        expect(page.locator("#boxes span")).to_have_text(["dog 0.50", "cat 0.90"])
        assert not show("classify").any()
        expect(page.locator("#classes span").nth(2)).to_have_text("<b>owl")
        show("detect")
        expect(page.locator("#classes li")).to_have_count(0)
