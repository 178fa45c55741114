"""Stored engines on the page: finding them, their reports, and a name's versions."""

import re

from playwright.sync_api import expect

from tests.api.page.visitor import BOXES, PHOTO, press, screenshot, visit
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
        screenshot(page, "versions.png")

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
    score = {
        "metric": "box.map50_95",
        "value": 0.7654321,
        "metrics": {},
        "images": 3,
        "notes": [],
        "skipped": [],
    }
    score |= {"device": "cpu", "ran_on": "cpu"}
    stock.job(
        status="succeeded", filename="val.zip", evaluated_id=engine, source_sha256="0" * 64, score=score
    )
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
        screenshot(page, "report.png")


def test_an_engine_of_tensors_for_two_targets(browser, server, stock):
    options = stock.manifest["options"] | {"nms": "none"}
    engine = stock.engine("net", variants=[{"targets": ["sm80"]}, {"targets": ["sm89"]}], options=options)
    with visit(browser, server, engine=engine) as page:
        expect(page.locator("#engines option")).to_contain_text(["net, sm89", "net, sm80"])
        expect(page.locator("#curl")).to_contain_text("/v2/models/net")
        expect(page.locator("#photo-drop")).to_be_hidden()
        with page.expect_download() as download:
            press(page, "Download plan")
        assert download.value.suggested_filename == "net.sm80.engine"


def test_every_one_of_many_engines_can_be_reached(browser, server, stock):
    oldest = stock.engine("veteran")
    stock.engine(variants=[{}] * 110, has_files=False)
    count = len(server.http.get("/v1/engines?limit=1000").json()["items"])
    with visit(browser, server, engine=oldest) as page:
        expect(page.locator("#engines option")).to_have_count(count)
        expect(page.locator("#versions h3")).to_contain_text("veteran")


def test_a_server_of_named_bundles_offers_only_what_it_can_do(browser, bundle, tmp_path):
    with Server(tmp_path, bundle.save(tmp_path / "yard.trt")) as server, visit(browser, server) as page:
        expect(page.locator("#engines")).to_contain_text("yard")
        page.locator("#photo").set_input_files(PHOTO)
        expect(page.locator("#boxes div")).to_have_count(len(BOXES))
        screenshot(page, "named-bundles.png")
        expect(page.get_by_role("button", name=re.compile("Build|Download|Delete|Roll back"))).to_have_count(
            0
        )
