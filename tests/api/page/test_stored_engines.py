"""Stored engines on the page: finding them, their reports, and a name's versions."""

import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

import trtbuild
from tests.api.page.visitor import BOXES, PHOTO, assert_revealed, press, screenshot, visit
from tests.support import shapes
from tests.support.server import Server


def test_a_names_versions_roll_back_and_delete(browser, server, stock):
    def live():
        return server.http.get("/v1/engines/weekly").json()["id"]

    first = stock.engine("weekly", "week-1.pt", names=["cat", "dog", "owl"])
    second = stock.engine("weekly", "week-2.pt")
    server.http.put("/v1/names/weekly", json={"protected": True})
    with visit(browser, server, engine=second) as page:
        newer, older = page.locator("#versions li").first, page.locator("#versions li").last
        expect(older).to_contain_text(re.compile(r"week-1\.pt.*\b20\d\d\b"))
        press(older, "View")
        expect(page.locator("#engines")).to_have_value(first)
        screenshot(page, "versions")

        press(page, "Roll back")
        expect(page.get_by_role("dialog")).to_contain_text(re.compile("The classes change.*is protected"))
        assert live() == second
        press(page, "Move it anyway")
        expect(older.locator(".badge")).to_have_text("live")
        assert live() == first
        expect(page.get_by_role("button", name="Roll back")).to_be_hidden()

        press(newer, "Delete")
        press(page.get_by_role("dialog"), "Delete")
        expect(newer.locator(".badge")).to_have_text("deleted")
        press(page, "Delete name")
        press(page.get_by_role("dialog"), "Delete")
        press(page, "Delete engine")
        press(page.get_by_role("dialog"), "Delete")
        expect(page.locator(f"#engines [value={first}]")).to_have_count(0)
    assert {server.http.get(f"/v1/engines/{ref}").status_code for ref in ("weekly", first, second)} == {404}


def test_accuracy_comes_first_and_figures_are_rounded(browser, server, stock):
    check = {"what": "scores", "metric": "RMS", "measured": 0.0123456789, "limit": 0.1548810161989307}
    verification = {"status": "passed", "engine_run": True, "ran_on": "NVIDIA L4", "checks": [check]}
    quantization = {
        "agreement": 0.98123456,
        "metric": "mAP50",
        "share": 0.91234,
        "size": [160, 160],
        "scales": {},
    }
    quantization |= {"calibration_images": 24, "held_out_images": 8, "held_out_results": 30}
    quantization |= {"sensitive_layers": ["stem"], "unsuited_layers": []}
    engine = stock.engine("old", verification=verification, quantization=quantization, tensorrt_version="0.9")
    stock.score(engine, 0.7654321)
    with visit(browser, server, engine=engine) as page:
        expect(page.locator("#accuracy strong")).to_have_text(
            ["0.765 box mAP50-95", "0.981 agreement with FP32"]
        )
        expect(page.locator("#accuracy")).to_contain_text(
            "of val.zip, on the CPU, and not by the engine itself"
        )
        assert (
            page.locator("#accuracy").bounding_box()["y"] < page.locator("#engine-facts").bounding_box()["y"]
        )
        expect(page.locator("#checks td")).to_have_text(["scores: RMS", "0.012", "0.15"])
        expect(page.locator("#engine-run")).to_contain_text("The engine itself ran on the NVIDIA L4")
        expect(page.locator("#unloadable")).to_contain_text("0.9, and this server has")
        expect(page.locator("#engines option:checked")).to_contain_text("cannot be loaded")
        page.locator("#details-title").click()
        screenshot(page, "report")


def test_an_engine_of_tensors_for_two_targets(browser, server, stock):
    options = stock.manifest["options"] | {"nms": "none"}
    engine = stock.engine("net", variants=[{"targets": ["sm80"]}, {"targets": ["sm89"]}], options=options)
    with visit(browser, server, engine=engine) as page:
        expect(page.locator("#engines option")).to_contain_text(["net, sm89", "net, sm80"])
        expect(page.locator("#curl")).to_contain_text(f"/v2/models/{engine}")
        expect(page.locator("#viewer")).to_be_hidden()
        with page.expect_download() as download:
            press(page, "Download plan")
        assert download.value.suggested_filename == "net.sm80.engine"


def test_every_one_of_many_engines_can_be_reached(browser, server, stock):
    oldest = stock.engine("veteran")
    many = stock.build_of(stock.engine(variants=[{}] * 100, has_files=False))
    count = len(server.http.get("/v1/engines?limit=1000").json()["items"])
    with visit(browser, server, engine=oldest) as page:
        expect(page.locator("#engines option")).to_have_count(count)
        expect(page.locator("#versions h3")).to_contain_text("veteran")
    for engine in server.http.get(f"/v1/builds/{many}").json()[
        "engine_ids"
    ]:  # or every later page reads them
        server.http.delete(f"/v1/engines/{engine}").raise_for_status()


def test_a_server_of_named_bundles_offers_only_what_it_can_do(browser, bundle, tmp_path):
    with (
        Server(tmp_path, bundle.save(tmp_path / "yard.trt")) as server,
        visit(browser, server, refusals=["net::ERR"]) as page,
    ):
        expect(page.locator("#engines")).to_contain_text("yard")
        page.locator("#photo").set_input_files(PHOTO)
        expect(page.locator("#outlines polygon")).to_have_count(len(BOXES))
        screenshot(page, "named-bundles")
        expect(page.get_by_role("button", name=re.compile("Build|Download|Delete|Roll back"))).to_have_count(
            0
        )

        server.process.terminate()
        expect(page.locator("#offline")).to_contain_text("may be out of date. The server cannot be reached")
        expect(page.locator("#offline")).to_be_in_viewport()


def test_versions_from_files_of_one_name_can_be_told_apart(browser, server, stock, width):
    older, newer = (stock.engine(f"twins-{width}", "best.pt") for _ in range(2))
    stock.score(older, 0.61)
    stock.score(newer, 0.72)
    with visit(browser, server, engine=newer, width=width) as page:
        rows = page.locator("#versions li")
        expect(rows.locator(".badge")).to_have_text(["live", "not live"])
        for row, engine, score in ((rows.first, newer, "0.720"), (rows.last, older, "0.610")):
            expect(row).to_contain_text(re.compile(rf"\d:\d\d:\d\d.*{stock.build_of(engine)}.*{score}", re.S))
        expect(page.locator("#engine-state .badge")).to_have_text("live")
        press(rows.last, "View")
        assert_revealed(page.locator("#engine-title"))
        expect(page.locator("#engine-state")).to_contain_text("not live No name points at this engine.")
        screenshot(page, "twins")
        press(rows.last, "Delete")
        expect(page.get_by_role("dialog")).to_contain_text(re.compile(rf"{older}.*0\.610.*not live", re.S))


def test_view_low_on_the_page_brings_the_engine_into_view(browser, server, stock, each_width):
    engines = [stock.engine() for _ in range(5)]
    with visit(browser, server, width=each_width) as page:
        last = page.locator("#builds li", has_text=stock.build_of(engines[0]))
        last.evaluate("(row) => row.scrollIntoView({ block: innerWidth > 900 ? 'start' : 'end' })")
        expect(page.locator("#engine-title")).not_to_be_in_viewport()
        press(last, "View")
        assert_revealed(page.locator("#engine-title"))
        expect(page.locator("#engines")).to_have_value(engines[0])
        expect(page.locator("#verdict")).to_be_in_viewport()


@pytest.fixture(scope="module")
def inconclusive(stock):
    blank = np.full((shapes.SIZE, shapes.SIZE, 3), 128, np.uint8)
    return stock.engine(bundle=trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS, calibration=[blank]))


def test_an_inconclusive_verification_gives_its_reason(browser, server, inconclusive, width):
    with visit(browser, server, engine=inconclusive, width=width) as page:
        expect(page.locator("#verdict")).to_have_text("inconclusive")
        expect(page.locator("#doubt")).to_be_visible()
        expect(page.locator("#doubt")).to_contain_text(
            "no sample had a detection. Build it again, and under “Sample images or tensors” give images"
        )
        page.locator("#doubt").scroll_into_view_if_needed()
        screenshot(page, "inconclusive")


def test_an_export_that_is_refused_says_what_to_do_in_view(browser, server, stock, width):
    with visit(browser, server, engine=stock.engine(f"rtx-{width}"), width=width, refusals=["422"]) as page:
        press(page, "Export for DeepStream")
        error = page.locator("#engine-error")
        expect(error).to_contain_text(re.compile("only in TensorRT-RTX.*“TensorRT flavour” set to tensorrt"))
        expect(error).not_to_contain_text("/v1/")
        assert_revealed(error)
        screenshot(page, "refused-export")


def test_an_export_is_built_and_then_downloaded(browser, simulated, tmp_path):
    simulated.change(tensorrt=True)
    with Server(tmp_path) as server:
        server.build(name="yard", flavor="tensorrt", size=64)
        with visit(browser, server, refusals=["409"]) as page:
            with page.expect_download() as download:
                press(page, "Export for Ultralytics")
                expect(page.locator("#download-notes")).to_contain_text("now being built")
            export = server.http.get("/v1/engines/yard/exports/ultralytics")
            assert download.value.suggested_filename == "yard-ultralytics.engine"
            assert download.value.path().read_bytes() == export.content
            expect(page.locator("#download-notes li")).to_have_text(
                json.loads(export.headers["trtbuild-notes"])
            )
            assert_revealed(page.locator("#download-notes"))
            screenshot(page, "export")
