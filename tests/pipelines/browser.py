"""Opening a report in headless Chromium."""

import base64
import io
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright


@contextmanager
def chromium():
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"]
        )


@contextmanager
def opened(browser, folder):
    """Fails if the page logs anything, opens a dialog, or asks for any file but itself."""
    url, faults = (folder / "report.html").as_uri(), []
    with browser.new_context(viewport={"width": 1280, "height": 800}, offline=True) as context:
        page = context.new_page()
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, lambda what: faults.append(what))
        page.goto(url)
        if page.locator("#viewer").count():
            expect(page.locator("#name")).not_to_be_empty()
        yield page
        requests = [getattr(fault, "url", repr(fault)) for fault in faults]
        assert [request for request in requests if not request.startswith("data:")] == [url]


def canvas(page):
    """The viewer's pixels, once it has drawn what it was last asked to."""
    url = page.evaluate(
        """async () => {
            await new Promise(requestAnimationFrame);
            return document.getElementById("canvas").toDataURL();
        }"""
    )
    picture = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    return np.asarray(picture.convert("RGB")).astype(int)


def column(page, table, index):
    cells = page.locator(f"[data-table={table}] tbody td:nth-child({index + 1})")
    return cells.all_text_contents()
