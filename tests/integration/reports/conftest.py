import shutil

import pytest
from playwright.sync_api import sync_playwright

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="package")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)


@pytest.fixture
def page(browser):
    """A page with empty storage. It fails the test on any script error, console message or network request."""
    unexpected_events = []

    def record_network_request(request):
        if not request.url.startswith(("file:", "data:", "blob:")):
            unexpected_events.append(request)

    context = browser.new_context(offline=True, has_touch=True)
    context.on("weberror", lambda error: unexpected_events.append(error.error))
    context.on("console", lambda message: unexpected_events.append(message.text))
    context.on("request", record_network_request)
    yield context.new_page()
    context.close()
    assert not unexpected_events
