"""A headless browser, and ways to use a report that is open in it.

GRAPHFOLD_FIREFOX names a Firefox to use in place of Chromium. Firefox calls its maker's services,
so run that under tests/cluster/isolated.sh. Firefox 153 needs a Playwright as old as 1.60.
"""

import os
import shutil

import pytest

DRAWN = """() => [...document.querySelectorAll('.work:not(.absent)')]
    .map((node) => [node.querySelector('title').textContent, node.classList[1]])"""
NUMBER = """(id) => JSON.parse(document.getElementById('data').textContent)
    .work.findIndex((work) => work.id === id)"""

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
DESKTOP = {"viewport": {"width": 1400, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


# Playwright keeps an event loop running in this thread, so it must end before other tests start.
@pytest.fixture(scope="module")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    firefox = os.environ.get("GRAPHFOLD_FIREFOX")
    program = firefox or next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        pytest.skip(f"none of {', '.join(BROWSERS)} is on PATH")
    with sync_api.sync_playwright() as playwright:
        if firefox:
            yield playwright.firefox.launch(executable_path=firefox, channel="moz-firefox")
        else:
            yield playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)


def node(page, work_id):
    number = page.evaluate(NUMBER, work_id)
    return page.locator(f'[data-work="{number}"]')


def click_work(page, work_id):
    node(page, work_id).click(position={"x": 8, "y": 5})


def panel(page, part=""):
    return page.locator(f"#panel {part}").first.text_content()


def go_to(page, position):
    page.fill("#position", str(position))
    page.press("#position", "Enter")
