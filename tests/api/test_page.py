"""The web page, in real Chromium. Set TRTBUILD_SCREENSHOTS to a folder to keep pictures of it."""

import json
import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.frontends.onnx.models import CNN, model
from tests.support import shapes
from tests.support.server import Server, paused

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PICTURE, BOXES, LABELS = shapes.scene(3, 480, 640)
PHOTO = {"name": "scene.png", "mimeType": "image/png", "buffer": shapes.encode(PICTURE)}
MARKUP = ["<img src=x onerror=document.title=1>", "<b>" + "w" * 90, "</li><script>document.title=2</script>"]
PATIENCE_MS = 180_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as it,
    ):
        yield it


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("page")) as running:
        yield running


@contextmanager
def visit(browser, server, *, width=1280, refusals=()):
    """Afterwards, checks that the page stayed at home and logged nothing but the expected `refusals`."""
    viewport, permissions = {"width": width, "height": 720}, ["clipboard-read", "clipboard-write"]
    with browser.new_context(viewport=viewport, permissions=permissions) as context:
        context.set_default_timeout(PATIENCE_MS)
        page, urls, errors = context.new_page(), [], []
        # Chromium starts reporting choosers some time after the first listener, and a key press can be sooner.
        page.on("filechooser", lambda _: None)
        context.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.on(
            "console", lambda message: message.type in ("error", "warning") and errors.append(message.text)
        )
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(server.url)
        expect(page.locator("[name=names]")).to_be_attached()
        yield page
    assert [url for url in urls if not url.startswith(f"{server.url}/")] == []
    assert [text for text in errors if not any(f"status of {status}" in text for status in refusals)] == []


def drop(page, text, path):
    """Chromium's own drag and drop, with a file on disk."""
    zone = page.get_by_text(text)
    zone.scroll_into_view_if_needed()
    box, session = zone.bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send(
            "Input.dispatchDragEvent", {"type": kind, "x": box["x"] + 5, "y": box["y"] + 5, "data": data}
        )


def tab_to(page, selector):
    for _ in range(200):
        if page.locator(f"{selector}:focus-visible").count():
            return
        page.keyboard.press("Tab")
    pytest.fail(f"Tab does not reach {selector}")


def screenshot(page, name):
    if folder := os.environ.get("TRTBUILD_SCREENSHOTS"):
        page.mouse.move(0, 0)
        page.screenshot(path=Path(folder) / name, full_page=True)


def assert_boxes_frame_the_shapes(page, names):
    expect(page.locator("#boxes div")).to_have_count(len(BOXES))
    expect(page.locator("#picture img")).to_have_js_property("naturalWidth", 640)
    image, matched = page.locator("#picture img").bounding_box(), {}
    for frame in page.locator("#boxes div").all():
        box = frame.bounding_box()
        left, top = box["x"] - image["x"], box["y"] - image["y"]
        corners = np.array([left, top, left + box["width"], top + box["height"]]) * 640 / image["width"]
        errors = np.abs(BOXES - corners).max(axis=1)
        assert errors.min() < 12
        assert frame.text_content().rpartition(" ")[0] == names[LABELS[errors.argmin()]]
        matched[errors.argmin()] = corners.tolist()
    assert len(matched) == len(BOXES)
    return list(matched.values())


def test_from_a_dropped_checkpoint_to_boxes(browser, server, tmp_path):
    with visit(browser, server) as page:
        drop(page, "Drop a checkpoint here", shapes.WEIGHTS)
        page.get_by_label("Name", exact=True).fill("shapes")
        page.get_by_label("Size", exact=True).fill(str(shapes.SIZE))
        page.get_by_label("Largest batch").fill("2")
        page.get_by_text("More options").click()
        page.locator("[name=names]").fill(shapes.OPTIONS["names"])
        page.locator("[name=input]").select_option("uint8")
        screenshot(page, "options.png")
        page.get_by_text("More options").click()
        values = page.evaluate_handle("""() => {
            const bar = document.querySelector("progress"), values = [];
            new MutationObserver((changes) => values.push(...changes.map((change) => change.oldValue)))
                .observe(bar, { attributeFilter: ["value"], attributeOldValue: true });
            return values;
        }""")
        with paused(server.process.pid):
            page.get_by_role("button", name="Build engine").click()
            expect(page.get_by_role("progressbar")).to_be_visible()
        expect(page.locator("#build-status")).to_have_text("Build succeeded")
        expect(page.get_by_role("progressbar")).to_be_hidden()
        assert any(value is not None for value in values.json_value())

        manifest = server.http.get("/v1/engines/shapes").json()["manifest"]
        assert (manifest["options"]["max_batch"], manifest["options"]["input"]) == (2, "uint8")
        expect(page.locator("#engines option:checked")).to_contain_text("shapes")
        expect(page.locator("#verdict")).to_have_text(manifest["verification"]["status"])
        expect(page.locator("#engine-run")).to_contain_text("The engine itself was not run")
        assert manifest["verification"]["checks"]
        expect(page.locator("#checks tbody tr")).to_contain_text(
            [check["what"] for check in manifest["verification"]["checks"]]
        )

        with page.expect_download() as download:
            page.get_by_role("button", name="Download plan").click()
        assert download.value.suggested_filename == "shapes.engine"
        assert download.value.path().read_bytes() == server.http.get("/v1/engines/shapes/plan").content

        (tmp_path / "scene.png").write_bytes(PHOTO["buffer"])
        drop(page, "Drop a photo here", tmp_path / "scene.png")
        drawn = assert_boxes_frame_the_shapes(page, shapes.NAMES)
        found = server.predict("shapes", PHOTO["buffer"]).json()["results"][0]["detections"]
        np.testing.assert_allclose(sorted(drawn), sorted(each["box"] for each in found), atol=0.5)
        screenshot(page, "desktop.png")

        page.get_by_role("button", name="Copy curl command").click()
        expect(page.locator("#copy")).to_have_text("Copied")
        command = page.evaluate("navigator.clipboard.readText()")
        assert command == f"curl -F image=@photo.jpg '{server.url}/v1/engines/shapes/predict'"


def test_class_names_stay_text_and_fit_a_phone(browser, server):
    build = server.build(names=json.dumps(MARKUP), name="n" * 64)
    with visit(browser, server, width=360) as page:
        page.locator("#engines").select_option(build["engine_ids"][0])
        page.locator("#photo").set_input_files(PHOTO)
        assert_boxes_frame_the_shapes(page, MARKUP)
        assert {text.rpartition(" ")[0] for text in page.locator("#detections li").all_text_contents()} == {
            *MARKUP
        }
        assert page.locator("main :is(img, b, script)").count() == 1  # the photo
        assert page.title() == "trtbuild"
        page.get_by_text("More options").click()
        screenshot(page, "phone.png")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_an_onnx_model_for_two_targets_through_a_cut_stream(browser, tmp_path):
    upload = {"name": "net.onnx", "mimeType": "application/onnx", "buffer": model(CNN).SerializeToString()}
    with Server(tmp_path) as server, visit(browser, server) as page:
        page.route("**/events", lambda route: route.fulfill(body=""), times=1)
        page.locator("[name=model]").set_input_files(upload)
        page.get_by_text("More options").click()
        for name, value in {"name": "net", "size": "8", "target": "sm80,sm89"}.items():
            page.locator(f"[name={name}]").fill(value)
        page.get_by_role("button", name="Build engine").click()
        expect(page.locator("#build-status")).to_have_text("Build succeeded")
        expect(page.locator("#engines option")).to_contain_text(["net, sm89", "net, sm80"])
        expect(page.locator("#curl")).to_contain_text("/v2/models/net")
        expect(page.locator("#photo-drop")).to_be_hidden()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download plan").click()
        assert download.value.suggested_filename == "net.sm80.engine"


def test_the_servers_errors_are_shown(browser, server):
    if not server.http.get("/v1/engines").json()["items"]:
        server.build()
    with visit(browser, server, refusals=[422]) as page:
        page.locator("[name=model]").set_input_files(shapes.WEIGHTS)
        page.get_by_label("Size", exact=True).fill("<i>large</i>")
        page.get_by_role("button", name="Build engine").click()
        expect(page.locator("#build-error")).to_contain_text("'<i>large</i>' is not a size")
        expect(page.get_by_role("button", name="Build engine")).to_be_enabled()

        expect(page.locator("#try")).to_be_visible()  # the engines have been listed
        with page.expect_response("**/predict") as response:
            page.locator("#photo").set_input_files(PHOTO | {"buffer": b"not a picture"})
        expect(page.locator("#predict-error")).to_have_text(response.value.json()["detail"])
        page.locator("#photo").set_input_files(PHOTO)
        expect(page.locator("#picture")).to_be_visible()
        expect(page.locator("#predict-error")).to_be_hidden()


def test_with_an_api_key_by_keyboard_alone(browser, tmp_path):
    def press(selector, key="Enter"):
        tab_to(page, selector)
        page.keyboard.press(key)

    def write(selector, text):
        tab_to(page, selector)
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.type(text)

    def choose(selector, file):
        with page.expect_file_chooser() as chooser:
            press(selector, "Space")
        chooser.value.set_files(file)

    with (
        Server(tmp_path, api_keys="open-sesame,guest:infer") as server,
        visit(browser, server, refusals=[401, 403]) as page,
    ):
        expect(page.locator("#key")).to_be_focused()
        screenshot(page, "key.png")
        write("#key", "wrong\n")
        expect(page.locator("#key-error")).to_contain_text("wrong")
        expect(page.locator("#key")).to_be_focused()
        write("#key", "guest\n")
        expect(page.locator("#key-form")).to_be_hidden()

        choose("[name=model]", shapes.WEIGHTS)
        write("[name=size]", str(shapes.SIZE))
        press("summary")
        write("[name=names]", shapes.OPTIONS["names"])
        write("[name=verify]", "f")
        press("#build")
        expect(page.locator("#build-error")).to_contain_text("lacks the build scope")
        write("#key", "open-sesame\n")
        expect(page.locator("#key-form")).to_be_hidden()
        press("#build")
        expect(page.locator("#verdict")).to_have_text("skipped")
        expect(page.locator("#build")).to_be_focused()
        with page.expect_download() as download:
            press("#download-bundle")
        assert re.fullmatch(r"eng_\w+\.zip", download.value.suggested_filename)
        choose("#photo", PHOTO)
        assert_boxes_frame_the_shapes(page, shapes.NAMES)
        press("#copy")
        expect(page.locator("#copy")).to_have_text("Copied")
        command = page.evaluate("navigator.clipboard.readText()")
        assert "Authorization: Bearer $KEY" in command and "open-sesame" not in command
        assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0
