"""What a person does on the page. Set TRTBUILD_SCREENSHOTS to a folder to keep images of it."""

import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import shapes

KEY = "open-sesame"
PATIENCE_MS = 180_000
PICTURE, BOXES, LABELS = shapes.scene(3, 480, 640)
PHOTO = {"name": "scene.png", "mimeType": "image/png", "buffer": shapes.encode(PICTURE)}


@contextmanager
def visit(browser, server, *, engine=None, width=1280, refusals=(), has_key=True):
    """Afterwards, checks that the page stayed at home and logged nothing but the expected `refusals`."""
    urls, errors = [], []
    with browser.new_page() as page:
        page.set_viewport_size({"width": width, "height": 720})
        page.set_extra_http_headers({"Authorization": f"Bearer {KEY}"} if has_key else {})
        # Chromium starts reporting choosers some time after the first listener, and a key press can be sooner.
        page.on("filechooser", lambda _: None)
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.on(
            "console", lambda message: message.type in ("error", "warning") and errors.append(message.text)
        )
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(server.url)
        expect(page.locator("#server")).to_contain_text("serving on")  # the forms are made in the same step
        if engine:
            page.locator("#engines").select_option(engine)
        yield page
    assert [url for url in urls if not url.startswith(f"{server.url}/")] == []
    assert [text for text in errors if not any(refusal in text for refusal in refusals)] == []


def drop(page, text, *paths):
    """Chromium's own drag and drop, with files on disk."""
    zone = page.get_by_text(text)
    zone.scroll_into_view_if_needed()
    box, session = zone.bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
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
    expect(page.locator("#image")).to_have_js_property("naturalWidth", 640)
    image, matched = page.locator("#image").bounding_box(), {}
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


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()
