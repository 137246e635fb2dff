"""The console in headless Chromium: the one on PATH, or the one that CHROMIUM names."""

import json
import os
import re
import shutil
from contextlib import contextmanager
from decimal import ROUND_HALF_UP, Decimal
from urllib.parse import parse_qsl

from playwright.sync_api import expect, sync_playwright

from tests.support.processes import ADMIN_TOKEN

TIMEOUT_MS = 30_000  # long enough for a busy machine
CLASSIFY_TOKEN = "token-for-classifying"
MARKUP = '<img src="//127.0.0.1:9/x" onerror="window.ran = 1">'

_REFRESH_INTERVAL_MS = 2000
_OPEN_VIEWS = ("try", "score")  # the others ask for the admin token by themselves
# Playwright itself disables background networking.
_CHROMIUM_ARGS = ["--disable-gpu", "--disable-quic"]


@contextmanager
def launch_chromium():
    executable = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert executable, (
        "the console's tests need chromium on PATH, or CHROMIUM set to such a browser"
    )
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_CHROMIUM_ARGS)


def format_percent(fraction):
    """Round as the console does."""
    return f"{float(Decimal(100 * fraction).quantize(Decimal('0.1'), ROUND_HALF_UP)):g}%"


class ConsolePage:
    """A console page that records its requests and its JavaScript errors."""

    def __init__(self, context):
        self.page = context.new_page()
        self.request_urls = []
        self.errors = []
        self.page.clock.install()  # it runs at the normal speed
        self.page.set_default_timeout(TIMEOUT_MS)
        self.page.on("request", lambda request: self.request_urls.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("console", self._record_console_error)
        self.answer = self.page.locator("#answer")
        self.dialog = self.page.get_by_role("dialog")
        self.notice = self.page.locator("#notice")
        self.outcome = self.page.locator(".outcome bdi:visible")

    def _record_console_error(self, message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            self.errors.append(message.text)  # such as a violation of the content security policy

    def open_page(self, server, fragment="", token=None):
        """`token` is for a server that classifies without one, and is not a demo."""
        self.origin = f"{server.url}/"
        self.page.goto(f"{self.origin}#{fragment}")
        if token:
            if dict(parse_qsl(fragment)).get("view", "try") in _OPEN_VIEWS:
                self.click("Enter token")
            self.submit_token(token)
            expect(self.dialog).to_be_hidden()
            expect(self.page.locator("#models")).to_have_text(re.compile(r"v\d|not live|None yet"))
            expect(self.page.locator("#model-form")).to_be_hidden()

    def skip_refresh_delay(self):
        """Advance the page's clock to its next refresh."""
        self.page.clock.fast_forward(_REFRESH_INTERVAL_MS)

    def submit_token(self, token=ADMIN_TOKEN):
        self.dialog.get_by_label("Token", exact=True).fill(token)
        self.click("Use token")

    def click(self, name, role="button"):
        self.page.get_by_role(role, name=name, exact=True).click()

    def open_view(self, name):
        """Click a tab, and return the view once it is loaded."""
        self.page.get_by_role("navigation", name="Views").get_by_role("link", name=name).click()
        return self.wait_for_view(name.lower())

    def wait_for_view(self, view_id):
        expect(self.page.locator(f"#{view_id}[aria-busy=false]")).to_be_visible()
        return self.page.locator(f"#{view_id}")

    def open_model(self, name):
        self.page.locator("#models").get_by_role("link", name=re.compile(f"^{name} ")).click()
        expect(self.page.get_by_role("heading", level=1)).to_have_text(name)

    def get_input_group(self, name):
        return self.page.get_by_role("group", name=name, exact=True)

    def get_input(self, name):
        return self.get_input_group(name).locator("input")

    def fill_inputs(self, values):
        self.wait_for_view("try")
        for name, text in values.items():
            self.get_input(name).fill(text)
        self.wait_until_idle()

    def wait_until_idle(self):
        self.wait_for_view("try")
        expect(self.page.locator("#try-layout[aria-busy=false]")).to_be_visible()

    def read_example(self):
        """Return the features that the Try view sends."""
        self.click("As JSON")
        features = json.loads(self.dialog.get_by_role("textbox").input_value())["features"]
        self.click("Close")
        return features

    def choose_model_file(self, path, name=None):
        """Open the upload dialog, and wait until it has checked the file."""
        self.click("Upload a model")
        if name:
            self.dialog.get_by_label("Name").fill(name)
        self.dialog.get_by_label("Model file").set_input_files(path)
        expect(self.dialog).not_to_contain_text("Checking the file")

    def upload_model_file(self, path, name=None):
        self.choose_model_file(path, name)
        self.click("Upload")

    def has_horizontal_overflow(self):
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")
