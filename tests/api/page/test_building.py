"""Building on the page. Several tests ask for the same engine, so only the first waits for it."""

import re

import numpy as np
from playwright.sync_api import expect

from tests.api.page.visitor import (
    KEY,
    PHOTO,
    assert_boxes_frame_the_shapes,
    assert_revealed,
    drop,
    press,
    screenshot,
    tab_to,
    visit,
)
from tests.support import shapes
from tests.support.server import paused


def fill_in(page, name):
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_role("textbox", name="Size", exact=True).fill(str(shapes.SIZE))
    page.get_by_label("Largest batch").fill("2")
    page.get_by_text("More options").click()
    page.get_by_label("Class names").fill(shapes.OPTIONS["names"])
    page.get_by_label("Input format").select_option("uint8")


def test_from_a_dropped_checkpoint_to_boxes(browser, server, tmp_path):
    with visit(browser, server) as page:
        drop(page, ".drop", shapes.WEIGHTS)
        fill_in(page, "shapes")
        screenshot(page, "options")
        page.get_by_text("More options").click()
        with server.building():
            press(page, "Build engine")
            assert_revealed(page.locator("#builds li").first)
            expect(page.locator("#builds [role=status]")).not_to_be_empty()
        assert_revealed(page.locator("#engine-title"))
        expect(page.locator("#engines option:checked")).to_contain_text("shapes")
        expect(page.locator("#builds .badge").first).to_have_text("succeeded")
        expect(page.get_by_role("progressbar")).to_be_hidden()

        manifest = server.http.get("/v1/engines/shapes").json()["manifest"]
        assert (manifest["options"]["max_batch"], manifest["options"]["input"]) == (2, "uint8")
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
        drop(page, "#viewer", tmp_path / "scene.png")
        drawn = assert_boxes_frame_the_shapes(page, shapes.NAMES)
        found = server.predict("shapes", PHOTO["buffer"]).json()["results"][0]["detections"]
        np.testing.assert_allclose(sorted(drawn), sorted(each["box"] for each in found), atol=0.5)
        screenshot(page, "whole", is_whole=True)


def test_a_live_name_waits_for_an_answer_to_its_warning(browser, server, stock):
    old = stock.engine("live", names=["cat", "dog", "owl"])
    with visit(browser, server) as page:
        page.locator("[name=model]").set_input_files(shapes.WEIGHTS)
        fill_in(page, "live")
        press(page, "Build engine")
        expect(page.get_by_role("dialog")).to_contain_text("label 0 from 'cat'")
        screenshot(page, "warning")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_be_hidden()
        page.reload()
        press(page.locator("#builds li").first, "Make live")
        expect(page.get_by_role("dialog")).to_be_visible()
        assert server.http.get("/v1/engines/live").json()["id"] == old
        press(page, "Move the name")
        expect(page.locator("#versions section", has_text="of live").locator("strong")).to_have_text(
            [shapes.WEIGHTS.name, "best.pt"]
        )
        assert server.http.get("/v1/engines/live").json()["manifest"]["names"] == list(shapes.NAMES)


def test_a_default_overrides_a_bundle_and_the_build_outlives_a_reload(browser, server, stock):
    raw = stock.engine(requested=stock.manifest["requested"] | {"nms": "none"})
    upload = {"name": "raw.zip", "mimeType": "application/zip"}
    upload["buffer"] = server.http.get(f"/v1/engines/{raw}/bundle").content
    stock.job(status="failed", filename="<b>bad.pt", error="TensorRT ran out of <i>memory.")
    with visit(browser, server) as page:
        newest = page.locator("#builds li").first
        expect(newest.get_by_text("TensorRT ran out of <i>memory.")).to_be_visible()
        page.locator("[name=model]").set_input_files(upload)
        page.get_by_text("More options").click()
        page.get_by_label("Duplicate removal").select_option("auto")
        with server.building() as held:
            with paused(server.process.pid):  # a slow upload, during which the user goes on
                press(page, "Build engine")
                page.locator("#build-name").fill("nex")
            expect(page.locator("#build-status")).to_be_empty()
            expect(page.locator("#build-name")).to_be_focused()
            held()
            page.reload()
            expect(newest.get_by_role("progressbar")).to_be_visible()
            expect(page.get_by_text("TensorRT ran out of")).to_be_hidden()
            screenshot(page, "building")
            press(newest, "Cancel")
            expect(newest.locator(".badge")).to_have_text("cancelled")
    assert server.http.get("/v1/builds").json()["items"][0]["options"]["nms"] == "auto"


def test_every_option_has_visible_help_and_samples_can_be_cleared(browser, server):
    body = server.http.get("/openapi.json").json()["paths"]["/v1/builds"]["post"]["requestBody"]
    options = body["content"]["multipart/form-data"]["schema"]["properties"]
    with visit(browser, server) as page:
        page.get_by_text("More options").click()
        shown = " ".join(page.locator("#build-form").inner_text().split())
        missing = {name for name, schema in options.items() if schema["description"] not in shown}
        assert missing == {"model", "weights", "calibration", "force", "expected_build_id"}

        page.locator("[name=calibration]").set_input_files([PHOTO, PHOTO])
        press(page, "Clear samples")
        expect(page.locator("[name=calibration]")).to_have_value("")
        expect(page.locator("[name=calibration]")).to_be_focused()


def test_mistakes_get_plain_words_in_view_that_go_away(browser, server, stock, tmp_path, width):
    with visit(browser, server, engine=stock.engine(), width=width, refusals=["422", "net::ERR"]) as page:
        error = page.locator("#build-error")
        drop(page, ".drop", shapes.WEIGHTS, __file__)
        expect(error).to_have_text("You dropped 2 files. Drop one at a time here.")
        assert_revealed(error)

        (checkpoint := tmp_path / "best.pt").write_bytes(b"epoch 1")
        page.locator("[name=model]").set_input_files(checkpoint)
        checkpoint.unlink()
        press(page, "Build engine")
        expect(error).to_contain_text("best.pt is a folder, or has changed since you chose it")

        with page.expect_response("**/decode") as response:
            page.locator("#photo").set_input_files(PHOTO | {"buffer": b"not an image"})
        assert response.value.json()["detail"].startswith("The request body is not")
        expect(page.locator("#predict-error")).to_contain_text("scene.png is not")
        assert_revealed(page.locator("#predict-error"))
        page.locator("#photo").set_input_files(PHOTO)
        expect(page.locator("#image")).to_be_visible()
        expect(page.get_by_role("alert")).to_have_count(0)


def test_with_an_api_key_by_keyboard_alone(browser, server):
    def hit(selector, key="Enter"):
        tab_to(page, selector)
        page.keyboard.press(key)

    def write(selector, text):
        tab_to(page, selector)
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.type(text)

    def choose(selector, file):
        with page.expect_file_chooser() as chooser:
            hit(selector, "Space")
        chooser.value.set_files(file)

    with visit(browser, server, refusals=["401"], has_key=False) as page:
        expect(page.locator("#key")).to_be_focused()
        screenshot(page, "key")
        write("#key", f"\u201c{KEY}\u201d\n")
        expect(page.locator("#key-error")).to_contain_text("curly quotes")
        write("#key", "wrong\n")
        expect(page.locator("#key-error")).to_contain_text("wrong")
        expect(page.locator("#key")).to_be_focused()
        write("#key", f"{KEY}\n")
        expect(page.locator("#key-form")).to_be_hidden()

        choose("[name=model]", shapes.WEIGHTS)
        write("[name=size]", str(shapes.SIZE))
        write("[name=max_batch]", "2")
        hit("summary")
        write("[name=names]", shapes.OPTIONS["names"])
        write("[name=input]", "u")
        hit("#build")
        expect(page.locator("#announcement")).to_have_text("Build succeeded")
        (engine,) = server.http.get("/v1/builds").json()["items"][0]["engine_ids"]
        expect(page.locator("#engines")).to_have_value(engine)
        assert_revealed(page.locator("#engine-title"))
        with page.expect_download() as download:
            hit("#download-bundle")
        assert download.value.suggested_filename.endswith(".zip")
        choose("#choose-photo", PHOTO)
        assert_boxes_frame_the_shapes(page, shapes.NAMES)
        hit("#try-conf", "End")
        expect(page.locator("#predict-status")).to_contain_text("0 found")
        hit("#copy")
        expect(page.locator("#copy")).to_have_text("Copied")
        command = page.evaluate("navigator.clipboard.readText()")
        assert "Authorization: Bearer $KEY" in command and KEY not in command
        assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


def test_a_wrong_field_is_pointed_at_in_the_pages_words(browser, server, stock, width):
    def assert_blamed(selector, words):
        expect(page.locator(f"{selector}-error")).to_contain_text(words)
        expect(page.locator(f"{selector}-error")).to_be_in_viewport()
        assert_revealed(page.locator(f"{selector}[aria-invalid=true]"))

    with visit(browser, server, engine=stock.engine(), width=width, refusals=["422"]) as page:
        press(page, "Build engine")
        assert_blamed("#model", "Choose a model first.")
        page.locator("#model").set_input_files(shapes.WEIGHTS)
        for name, value, words in [
            ("size", "<i>max_batch</i>", "Size: '<i>max_batch</i>' is not a size"),
            ("max_batch", "0", "Largest batch must be a whole number"),
            ("opt_batch", "8", "Usual batch 8 is above “Largest batch” 1"),  # which is folded away
            ("mean", "grey", "Mean should be a valid number, not 'grey'"),
            ("name", "my model", "'my model' is not a valid name"),
        ]:
            page.locator(f"#build-{name}").evaluate("(field, value) => (field.value = value)", value)
            press(page, "Build engine")
            assert_blamed(f"#build-{name}", words)
            screenshot(page, f"wrong-{name}")
            page.locator(f"#build-{name}").fill("")

        page.locator("#photo").set_input_files(PHOTO)
        for name, value, words in [
            ("max_det", "0", "Maximum results must be a whole number, 1 or more."),
            ("tile", "4", "Tile size must be 16 pixels or more"),
            ("classes", "owl", "'owl' is not one of the model's class names"),
        ]:
            page.locator(f"#try-{name}").fill(value)
            page.keyboard.press("Enter")
            assert_blamed(f"#try-{name}", words)
            expect(page.locator("#outlines polygon")).to_have_count(0)
            press(page, "Reset to built values")


def test_the_page_says_what_a_key_may_do(browser, server, stock, width):
    stock.engine(f"keyed-{width}")
    engine = stock.engine(f"keyed-{width}")
    with visit(browser, server, width=width, refusals=["401", "403"], has_key=False) as page:
        page.locator("#key").fill("guest")
        press(page, "Use key")
        assert_revealed(page.locator("#key-rights"))
        expect(page.locator("#rights")).to_contain_text("may try engines on images")
        expect(page.locator("#key-form")).to_be_hidden()
        expect(page.locator("#engines")).to_have_value(engine)
        expect(page.locator("#versions li")).to_have_count(2)
        changes = page.get_by_role("button", name=re.compile("Build|Download|Delete|Roll back|Make live"))
        expect(changes).to_have_count(0)
        screenshot(page, "infer-key")
        page.locator("#photo").set_input_files(PHOTO)
        assert_boxes_frame_the_shapes(page, shapes.NAMES)

        press(page, "Use another key")
        page.locator("#key").fill("maker")
        press(page, "Use key")
        expect(page.locator("#rights")).to_contain_text("may not try engines")
        expect(page.locator("#viewer")).to_be_hidden()
        expect(page.get_by_role("button", name="Roll back")).to_be_visible()
