import shutil

import pytest

from nnexport.report.html import render
from tests.report.browser import Browser


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    browser = Browser(executable, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Whatever the test then does, the page must not fail or fetch anything."""

    def show(report, **options):
        (tmp_path / "report.html").write_text(render(report), encoding="utf-8")
        browser.open(tmp_path / "report.html", **options)
        return browser

    yield show
    assert browser.seen("Runtime.exceptionThrown") == []
    fetched = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
    assert set(fetched) <= {(tmp_path / name).as_uri() for name in ("report.html", "other.html")}
