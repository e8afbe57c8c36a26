"""The page at / and the reference at /docs. The slow tests use them in headless Chromium."""

import os
import re

import pytest
from selenium.webdriver import Chrome, ChromeOptions, ChromeService, Keys
from selenium.webdriver.common.by import By

from leadout.api.protocols.responses.responses_body import ResponsesBody
from leadout.errors import UnavailableError
from tests.api.in_process import PREFIX
from tests.api.programs import system_program
from tests.api.scripted_backend import thinking
from tests.serving import eventually

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
BROWSER_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_a_page_loads_nothing_from_anywhere(scripted, path):
    status, headers, page = scripted.request("GET", path, x_api_key=scripted.key)
    assert (status, headers["Content-Type"]) == (200, "text/html; charset=utf-8")
    assert headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert not re.search(r"https?://|\ssrc=|href=\"/", page)


def test_the_reference_lists_the_routes_and_their_fields(scripted):
    _, page = scripted.call("/docs")
    assert "POST /v1/messages/count_tokens" in page
    assert all(f"<code>{name}</code>" in page for name in ResponsesBody.model_fields)


@pytest.fixture(scope="module")
def browser():
    options = ChromeOptions()
    options.binary_location = system_program("chromium", "chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in BROWSER_FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # without which it does not start as root
    with Chrome(options, ChromeService(system_program("chromedriver", "chromium-driver"))) as browser:
        yield browser


def texts(browser, selector):
    return [
        element.get_attribute("textContent") for element in browser.find_elements(By.CSS_SELECTOR, selector)
    ]


def wait_for(condition):
    return eventually(condition, seconds=30)


def press(browser, *keys):
    browser.switch_to.active_element.send_keys(*keys)


def focused(browser):
    return browser.switch_to.active_element.get_attribute("id")


def open_with_key(browser, url, key):
    browser.get(url)
    wait_for(lambda: focused(browser) == "key")
    press(browser, key, Keys.ENTER)
    wait_for(lambda: focused(browser) == "message")


@pytest.mark.slow
def test_a_chat_by_keyboard_under_a_prefix_with_a_key(browser, scripted):
    scripted.backend.replies = [thinking("Hmm.") + MARKUP] * 2
    scripted.backend.step_s = 0.002
    open_with_key(browser, scripted.url + PREFIX, scripted.key)
    assert texts(browser, "aside > dl dd") == [
        "fixed",
        "draft_model",
        "1 running, 1 starting",
        "none",
        "0",
        "3.0",
        "75%",
    ]

    press(browser, MARKUP)
    for _ in range(3):
        press(browser, Keys.TAB)
    assert focused(browser) == "compare"
    press(browser, Keys.SPACE, Keys.ENTER)
    (verdict,) = wait_for(lambda: texts(browser, ".verdict"))
    assert verdict.startswith("The same text, at")
    first, second = scripted.backend.requests
    assert (first.sampling, scripted.backend.block_sizes) == (second.sampling, [None, 0])

    assert texts(browser, ".question") + texts(browser, ".answer") == [MARKUP] * 3
    assert not browser.find_elements(By.CSS_SELECTOR, "#transcript img, #transcript b")
    assert {len(text) for text in texts(browser, ".reply:first-child .answer .target")} == {1}
    assert texts(browser, ".reply:first-child .answer .drafter")
    assert not texts(browser, ".reply:last-child .drafter")
    assert all("tokens/s" in speed for speed in texts(browser, ".speed"))

    scripted.backend.copied = True
    press(browser, "Again", Keys.ENTER)
    wait_for(lambda: len(texts(browser, ".verdict")) == 2)
    assert texts(browser, ".answer .copy") == ["ine"]
    assert scripted.backend.prompts[2].count(MARKUP) == 2
    assert [entry for entry in browser.get_log("browser") if "401" not in entry["message"]] == []


@pytest.mark.slow
def test_errors_are_shown_and_a_reply_can_be_stopped(browser, scripted):
    browser.get(scripted.url)
    wait_for(lambda: focused(browser) == "key")
    press(browser, "wrong", Keys.ENTER)
    wait_for(lambda: texts(browser, "#key-error") == ["The server refused that key."])

    open_with_key(browser, scripted.url, scripted.key)
    scripted.backend.refusal = UnavailableError(MARKUP)
    press(browser, "Hello", Keys.ENTER)
    wait_for(lambda: texts(browser, ".reply .error") == [MARKUP])

    scripted.backend.reset()
    scripted.backend.prefill_s = 600
    press(browser, "Hello", Keys.ENTER)
    wait_for(lambda: texts(browser, "#queue-depth") == ["1"])
    press(browser, Keys.TAB)
    press(browser, Keys.ENTER)
    wait_for(lambda: not scripted.backend.num_running)
    assert texts(browser, ".reply .error")[1] == "Stopped."


@pytest.mark.slow
def test_nothing_overflows_a_narrow_screen(browser, scripted):
    screen = {"width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    try:
        scripted.backend.replies = ["unbroken" * 20]
        open_with_key(browser, scripted.url, scripted.key)
        press(browser, "unbroken" * 10, Keys.ENTER)
        wait_for(lambda: texts(browser, ".answer") == ["unbroken" * 20])
        assert browser.execute_script("return document.documentElement.scrollWidth") <= screen["width"]
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


@pytest.mark.slow
def test_learning_is_shown_and_its_reasons_stay_text(browser, scripted, monkeypatch):
    learning = {
        "version": 2,
        "state": "training",
        "faults": [MARKUP],
        "history": [{"tokens_per_step": figure} for figure in (1.0, 2.0, 3.0)],
        "changes": [{"time": 0, "kind": "promoted", "version": 2, "reason": MARKUP}],
    }
    plain_status = scripted.backend.status

    async def status():
        return await plain_status() | {"learning": learning}

    monkeypatch.setattr(scripted.backend, "status", status)
    open_with_key(browser, scripted.url, scripted.key)
    assert texts(browser, "#learning dd") == ["2", "training", "3.0"]
    assert browser.find_element(By.ID, "history-line").get_dom_attribute("points") == "0,29 50,15 100,1"
    (change,) = texts(browser, "#changes li")
    assert change.endswith(f"version 2 promoted: {MARKUP}.")
    assert not browser.find_elements(By.CSS_SELECTOR, "#learning img, #learning b")
