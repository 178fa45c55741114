"""Building on the page. Several tests ask for the same engine, so only the first waits for it."""

import numpy as np
from playwright.sync_api import expect

from tests.api.page.visitor import (
    KEY,
    PHOTO,
    assert_boxes_frame_the_shapes,
    drop,
    press,
    screenshot,
    tab_to,
    visit,
)
from tests.support import shapes


def fill_in(page, name):
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_role("textbox", name="Size", exact=True).fill(str(shapes.SIZE))
    page.get_by_label("Largest batch").fill("2")
    page.get_by_text("More options").click()
    page.get_by_label("Class names").fill(shapes.OPTIONS["names"])
    page.get_by_label("Input format").select_option("uint8")


def test_from_a_dropped_checkpoint_to_boxes(browser, server, tmp_path):
    with visit(browser, server) as page:
        drop(page, "Drop a checkpoint here", shapes.WEIGHTS)
        fill_in(page, "shapes")
        screenshot(page, "options.png")
        page.get_by_text("More options").click()
        page.route("**/events", lambda route: route.fulfill(body=""), times=1)  # as a proxy may cut it
        values = page.evaluate_handle("""() => {
            const values = [];
            new MutationObserver((changes) => values.push(...changes.map((change) => change.oldValue)))
                .observe(document.body, { subtree: true, attributeFilter: ["value"], attributeOldValue: true });
            return values;
        }""")
        press(page, "Build engine")
        expect(page.locator("#engines option:checked")).to_contain_text("shapes")
        expect(page.locator("#builds .badge").first).to_have_text("succeeded")
        expect(page.get_by_role("progressbar")).to_be_hidden()
        assert any(value is not None for value in values.json_value())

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
        drop(page, "Drop a photo", tmp_path / "scene.png")
        drawn = assert_boxes_frame_the_shapes(page, shapes.NAMES)
        found = server.predict("shapes", PHOTO["buffer"]).json()["results"][0]["detections"]
        np.testing.assert_allclose(sorted(drawn), sorted(each["box"] for each in found), atol=0.5)
        screenshot(page, "desktop.png")

        page.get_by_role("button", name="Copy curl command").click()
        expect(page.locator("#copy")).to_have_text("Copied")
        command = page.evaluate("navigator.clipboard.readText()")
        assert command == f"curl -F image=@photo.jpg '{server.url}/v1/engines/shapes/predict'"


def test_a_live_name_waits_for_an_answer_to_its_warning(browser, server, stock):
    old = stock.engine("live", names=["cat", "dog", "owl"])
    with visit(browser, server) as page:
        page.locator("[name=model]").set_input_files(shapes.WEIGHTS)
        fill_in(page, "live")
        press(page, "Build engine")
        expect(page.get_by_role("dialog")).to_contain_text("label 0 from 'cat'")
        screenshot(page, "warning.png")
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
            press(page, "Build engine")
            held()
            page.reload()
            expect(newest.get_by_role("progressbar")).to_be_visible()
            expect(page.get_by_text("TensorRT ran out of")).to_be_hidden()
            screenshot(page, "building.png")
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
        assert missing == {"model", "weights", "calibration", "force"}

        page.locator("[name=calibration]").set_input_files([PHOTO, PHOTO])
        press(page, "Clear samples")
        expect(page.locator("[name=calibration]")).to_have_value("")
        expect(page.locator("[name=calibration]")).to_be_focused()


def test_mistakes_get_plain_words_that_go_away(browser, server, stock, tmp_path):
    with visit(browser, server, engine=stock.engine(), refusals=["422", "net::ERR"]) as page:
        error = page.locator("#build-error")
        drop(page, "Drop a checkpoint here", shapes.WEIGHTS, __file__)
        expect(error).to_have_text("You dropped 2 files. Drop one at a time here.")

        (checkpoint := tmp_path / "best.pt").write_bytes(b"epoch 1")
        page.locator("[name=model]").set_input_files(checkpoint)
        page.get_by_role("textbox", name="Size", exact=True).fill("<i>large</i>")
        press(page, "Build engine")
        expect(error).to_contain_text("'<i>large</i>' is not a size")

        page.route("**/builds", lambda route: route.abort("connectionrefused"), times=1)
        press(page, "Build engine")
        expect(error).to_contain_text("The server cannot be reached")
        checkpoint.unlink()
        press(page, "Build engine")
        expect(error).to_contain_text("best.pt is a folder, or has changed since you chose it")

        with page.expect_response("**/predict?*") as response:
            page.locator("#photo").set_input_files(PHOTO | {"buffer": b"not an image"})
        expect(page.locator("#predict-error")).to_have_text(response.value.json()["detail"])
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

    with visit(browser, server, refusals=["401", "403"], has_key=False) as page:
        expect(page.locator("#key")).to_be_focused()
        screenshot(page, "key.png")
        write("#key", f"\u201c{KEY}\u201d\n")
        expect(page.locator("#key-error")).to_contain_text("curly quotes")
        write("#key", "wrong\n")
        expect(page.locator("#key-error")).to_contain_text("wrong")
        expect(page.locator("#key")).to_be_focused()
        write("#key", "guest\n")
        expect(page.locator("#key-form")).to_be_hidden()

        choose("[name=model]", shapes.WEIGHTS)
        write("[name=size]", str(shapes.SIZE))
        write("[name=max_batch]", "2")
        hit("summary")
        write("[name=names]", shapes.OPTIONS["names"])
        write("[name=input]", "u")
        hit("#build")
        expect(page.locator("#build-error")).to_contain_text("lacks the build scope")
        write("#key", f"{KEY}\n")
        expect(page.locator("#key-form")).to_be_hidden()
        hit("#build")
        expect(page.locator("#announcement")).to_have_text("Build succeeded")
        (engine,) = server.http.get("/v1/builds").json()["items"][0]["engine_ids"]
        expect(page.locator("#engines")).to_have_value(engine)
        expect(page.locator("#build")).to_be_focused()
        with page.expect_download() as download:
            hit("#download-bundle")
        assert download.value.suggested_filename.endswith(".zip")
        choose("#photo", PHOTO)
        assert_boxes_frame_the_shapes(page, shapes.NAMES)
        hit("#try-conf", "End")
        expect(page.locator("#predict-status")).to_contain_text("0 found")
        hit("#copy")
        expect(page.locator("#copy")).to_have_text("Copied")
        command = page.evaluate("navigator.clipboard.readText()")
        assert "Authorization: Bearer $KEY" in command and KEY not in command
        assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0
