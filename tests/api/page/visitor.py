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
DESKTOP, PHONE = 1280, 360
RECTANGLES = """all => all.map((each) => {
    const { left, top, right, bottom } = each.getBoundingClientRect();
    return [left, top, right, bottom];
})"""
PICTURE, BOXES, LABELS = shapes.scene(3, 480, 640)
PHOTO = {"name": "scene.png", "mimeType": "image/png", "buffer": shapes.encode(PICTURE)}


@contextmanager
def visit(browser, server, *, engine=None, width=DESKTOP, refusals=(), has_key=True):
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
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [url for url in urls if not url.startswith(f"{server.url}/")] == []
    assert all(any(refusal in text for refusal in refusals) for text in errors), errors


def drop(page, selector, *paths):
    """Chromium's own drag and drop, with files on disk."""
    zone = page.locator(selector)
    zone.scroll_into_view_if_needed()
    box, session = zone.bounding_box(), page.context.new_cdp_session(page)
    middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "data": data} | middle)


def tab_to(page, selector):
    for _ in range(200):
        if page.locator(f"{selector}:focus-visible").count():
            return
        page.keyboard.press("Tab")
    pytest.fail(f"Tab does not reach {selector}")


def screenshot(page, name, is_whole=False):
    if folder := os.environ.get("TRTBUILD_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}-{page.viewport_size['width']}.png", full_page=is_whole)


def boxes_drawn(page, image_width):
    """Where the outlines are on the screen, best first, in the pixels of the image under them."""
    image, *outlines = page.locator("#image, #outlines polygon").evaluate_all(RECTANGLES)
    corners = np.array(outlines[::-1]).reshape(-1, 4) - image[:2] * 2
    return corners * image_width / (image[2] - image[0])


def assert_boxes_frame_the_shapes(page, names):
    expect(page.locator("#outlines polygon")).to_have_count(len(BOXES))
    expect(page.locator("#image")).to_have_js_property("naturalWidth", 640)
    drawn, listed = boxes_drawn(page, 640), page.locator("#detections li").all_text_contents()
    errors = np.abs(drawn[:, None] - BOXES).max(axis=2)
    assert errors.min(axis=1).max() < 12 and len(set(errors.argmin(axis=1))) == len(BOXES)
    assert [text.rpartition(" ")[0] for text in listed] == [names[x] for x in LABELS[errors.argmin(axis=1)]]
    return drawn.tolist()


def assert_revealed(answer):
    expect(answer).to_be_focused()
    expect(answer).to_be_in_viewport(ratio=0.99)


def leave(page):
    """Another tab comes to the front. A browser under remote control would report every tab as visible."""
    page.evaluate("Object.defineProperty(document, 'hidden', { value: true })")
    page.evaluate("import('./web/state.js').then(({ refresh }) => refresh())")  # outlasts a reading under way


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()
