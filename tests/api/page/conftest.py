"""One server and one real Chromium for all of the page's tests."""

import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.page.stock import Stock
from tests.api.page.visitor import DESKTOP, KEY, PATIENCE_MS, PHONE
from tests.support.server import Server

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="package")
def browser():
    """One window, in which each test opens a tab. A window for each costs far more."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=FLAGS) as process,
        process.new_context(permissions=["clipboard-read", "clipboard-write"]) as window,
    ):
        window.set_default_timeout(PATIENCE_MS)
        window.new_page()  # keeps it open
        yield window


def pytest_generate_tests(metafunc):
    """A phone shows least, so a test's `width` is a phone's. With --full, or as `each_width`, it is a desktop's too."""
    for name, has_both in (("width", metafunc.config.getoption("--full")), ("each_width", True)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, [DESKTOP, PHONE] if has_both else [PHONE])


@pytest.fixture(scope="package")
def server(browser, tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("page"), api_keys=f"{KEY},guest:infer,maker:build", max_video_frames=8
    ) as running:
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture(scope="package")
def stock(server, bundle):
    with closing(Stock(server, bundle)) as it:
        yield it
