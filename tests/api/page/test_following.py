"""The page follows what other clients do to the server, and never acts on what it saw earlier."""

import re

import numpy as np
from playwright.sync_api import expect

from tests.api.page.visitor import (
    BOXES,
    DESKTOP,
    LABELS,
    PHONE,
    PHOTO,
    assert_revealed,
    leave,
    press,
    screenshot,
    visit,
)
from tests.support import shapes
from tests.support.running import MODEL
from trtbuild_api.service.store.bundles import zipped


def test_running_builds_stay_first_and_their_names_are_not_taken_unasked(browser, server, stock):
    """Both tabs ask for the engine that is being built, so there is only one to wait for."""
    upload = {"name": "second.json", "mimeType": "", "buffer": MODEL}
    tried = stock.engine()
    with visit(browser, server, width=PHONE) as watching, visit(browser, server, engine=tried) as typing:
        pages = [watching, typing]
        with server.building() as held:
            first = server.submit(("first.json", MODEL), name="busy", wait=False).json()
            held()
            for number in range(6):
                stock.job(status="cancelled", filename=f"later-{number}.pt")
            for page in pages:
                expect(page.locator("#builds li").nth(1)).to_contain_text("later-5.pt")
                expect(page.locator("#builds li").first).to_contain_text(first["id"])
                expect(page.locator("#builds .badge").first).to_have_text("running")
                expect(page.locator("#builds [role=status]")).not_to_be_empty()
            for page in pages:
                page.locator("#model").set_input_files(upload)
                page.get_by_label("Name", exact=True).fill("busy")
                press(page, "Build engine")
                assert_revealed(page.locator("#builds li:focus", has_text="second.json"))
                screenshot(page, "running")
            (field := typing.locator("#try-classes")).fill("circ")
        expect(watching.get_by_role("dialog").locator("dd")).to_contain_text([first["id"], "second.json"])
        expect(typing.locator("#announcement")).to_have_text("Build succeeded")
        for page in pages:
            expect(page.locator("#builds li", has_text=first["id"]).locator(".badge")).to_have_text(
                "succeeded"
            )
        assert server.http.get("/v1/names/busy").json()["build_id"] == first["id"]
        press(watching, "Move the name")
        expect(watching.locator("#versions strong")).to_have_text(["second.json", "first.json"])
        expect(typing.locator("#engines")).to_have_value(tried)
        expect(field).to_have_value("circ")
        expect(field).to_be_focused()
        assert server.http.get("/v1/names/busy").json()["history"][0]["filename"] == "second.json"


def test_an_open_page_shows_moves_and_deletions_and_keeps_the_focus(browser, server, stock, width):
    name = f"watched-{width}"
    first = stock.engine(name)
    with visit(browser, server, engine=first, width=width) as page:
        expect(page.locator("#engine-state .badge")).to_have_text("live")
        (button := page.get_by_role("button", name="Delete name")).focus()
        stock.engine(name)
        expect(page.locator("#versions li .badge")).to_have_text(["live", "not live"])
        expect(page.locator("#engine-state .badge")).to_have_text("not live")
        expect(button).to_be_focused()
        server.http.delete(f"/v1/engines/{first}").raise_for_status()
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        expect(page.locator("#engine-notice")).to_have_text(f"{first} has been deleted.")


def test_a_tab_that_is_out_of_date_shows_the_present_before_it_moves_a_name(browser, server, stock, width):
    def live():
        return server.http.get(f"/v1/engines/{name}").json()["id"]

    name = f"contested-{width}"
    first, second = (stock.engine(name, f"week-{number}.pt") for number in (1, 2))
    with visit(browser, server, engine=second, width=width) as page:
        dialog, versions = page.get_by_role("dialog"), page.locator("#versions li")
        expect(versions).to_have_count(2)
        leave(page)
        stock.engine(name, "week-3.pt")
        press(page, "Roll back")
        expect(dialog.locator("dd")).to_contain_text(["week-3.pt", "week-2.pt"])
        expect(versions).to_have_count(3)

        fourth = stock.engine(name, "week-4.pt", names=["cat", "dog", "owl"])
        press(dialog, "Move the name")
        expect(dialog).to_contain_text("The name changed while you were deciding")
        expect(dialog.locator("dd")).to_contain_text(["week-4.pt", "week-3.pt"])
        screenshot(page, "changed")
        press(dialog, "Leave it")
        assert live() == fourth

        press(versions.last, "Make live")
        expect(dialog).to_contain_text("The classes change")
        fifth = stock.engine(name, "week-5.pt")
        press(dialog, "Move the name")
        expect(dialog.locator("dd")).to_contain_text(["week-5.pt", "week-1.pt"])
        expect(dialog).not_to_contain_text("The classes change")
        assert live() == fifth
        with page.expect_request(lambda request: "force=false" in request.url) as move:
            press(dialog, "Move the name")
        assert move.value.post_data_json["expected_build_id"] == stock.build_of(fifth)
        assert_revealed(page.locator("#engine-title"))
        assert live() == first

        press(page, "Delete name")
        expect(dialog).to_contain_text("week-1.pt")
        sixth = stock.engine(name, "week-6.pt")
        press(dialog, "Delete")
        expect(dialog).to_contain_text("week-6.pt")
        assert live() == sixth


def test_a_gate_gives_its_reasons_and_a_forced_move_is_marked(browser, server, stock):
    stock.engine("gated", "good.pt")
    server.http.put("/v1/names/gated", json={"gate": {"max_class_drop": 0.1}}).raise_for_status()
    worse = stock.engine(filename="confused.pt", wanted="gated", names=["square", "circle", "triangle"])
    rows = np.hstack([(BOXES[:, :2] + BOXES[:, 2:]) / 2, BOXES[:, 2:] - BOXES[:, :2]]) / ([640, 480] * 2)
    labels = "\n".join(" ".join(map(str, [label, *row])) for label, row in zip(LABELS, rows, strict=True))
    files = {"images/val/a.png": PHOTO["buffer"], "labels/val/a.txt": labels.encode()}
    files["data.yaml"] = f"val: images/val\nnames: {list(shapes.NAMES)}".encode()
    form = {"files": {"dataset": zipped(files)}, "data": {"against": "gated", "data": "data.yaml"}}
    score = server.http.post(f"/v1/engines/{worse}/evaluations?wait=true", **form).json()["score"]
    for width in (PHONE, DESKTOP):
        with visit(browser, server, engine=worse, width=width) as page:
            expect(page.locator("#accuracy")).to_contain_text(
                f"{-score['comparison']['change']:.3f} on the same data"
            )
            expect(page.locator("#accuracy")).to_contain_text("The classes that lost most: square")
            press(page.locator("#builds li", has_text=stock.build_of(worse)), "Make live")
            expect(page.get_by_role("dialog")).to_contain_text(
                re.compile("The gate holds it back. .* of circle fell")
            )
            screenshot(page, "gate")
            if width == DESKTOP:
                press(page, "Move it anyway")
                expect(page.locator("#versions li").first).to_contain_text(
                    re.compile("confused.pt.*by force")
                )
                expect(page.locator("#versions")).to_contain_text("0.1 for any class")
                screenshot(page, "forced")
