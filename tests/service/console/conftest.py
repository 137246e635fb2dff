import pytest

from tests.support.browser import CLASSIFY_TOKEN, ConsolePage, launch_chromium
from tests.support.http_proxy import HttpProxy
from tests.support.loans import LOAN_POLICY, fit_loan_model, put_policy
from tests.support.processes import ADMIN_TOKEN


# Not for the whole session, since Playwright's event loop would break tests that use asyncio.
@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def console(browser):
    """A page that must end with no script error, stored data, other host or token in a URL."""
    with browser.new_context() as context:
        console_page = ConsolePage(context)
        yield console_page
        storage_size = console_page.page.evaluate("localStorage.length + sessionStorage.length")
        assert (storage_size, context.cookies(), console_page.errors) == (0, [], [])
        assert console_page.page.evaluate("window.ran") is None  # set by MARKUP
        for url in (*console_page.request_urls, console_page.page.url):
            assert url.removeprefix("blob:").startswith(console_page.origin)
            assert ADMIN_TOKEN not in url
            assert CLASSIFY_TOKEN not in url


@pytest.fixture
def proxy(server):
    with HttpProxy(server) as http_proxy:
        yield http_proxy


@pytest.fixture
def loan_server(server):
    """The shared server, with the loan model and its policy."""
    server.push_model(fit_loan_model())
    put_policy(server, LOAN_POLICY)
    return server
