"""The system's Chromium and Firefox, which can look up no host, and what a visitor does in them."""

import functools
import shutil
from contextlib import contextmanager

import pytest

# Each browser's commands, and how it is launched. Playwright turns off telemetry and updates.
_BROWSERS = {
    "chromium": (
        ["chromium", "chromium-browser"],
        {
            "args": [
                *("--disable-background-networking", "--disable-component-update"),
                *("--disable-quic", "--disable-gpu", "--no-proxy-server"),
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            ]
        },
    ),
    "firefox": (
        ["firefox-esr", "firefox"],
        {
            "channel": "moz-firefox",  # a stock build, through WebDriver BiDi
            "firefox_user_prefs": {
                "network.dns.disabled": True,
                "network.proxy.type": 0,
                "network.trr.mode": 5,
                "network.captive-portal-service.enabled": False,
                "toolkit.telemetry.enabled": False,
                "app.update.auto": False,
            },
        },
    ),
}


def _path_of(name):
    return next(filter(None, map(shutil.which, _BROWSERS[name][0])), None)


@pytest.fixture(scope="module")
def launched():
    """Gives the browser of that name."""
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=60_000)
    with api.sync_playwright() as playwright:

        @functools.cache
        def launch(name):
            if not (path := _path_of(name)):
                pytest.skip(f"needs {name} on the PATH")
            return playwright[name].launch(executable_path=path, **_BROWSERS[name][1])

        yield launch


@pytest.fixture(params=_BROWSERS)
def browser(request, launched):
    return launched(request.param)


@pytest.fixture
def browsers(launched):
    """All at once, for a test that starts servers of its own."""
    return [launched(name) for name in [*filter(_path_of, _BROWSERS)] or _BROWSERS]


@pytest.fixture
def expect(launched):
    return pytest.importorskip("playwright.sync_api").expect


@contextmanager
def visit(browser, url, **options):
    """The page must raise nothing, break no rule of its policy, and ask for nothing unusual."""
    page, faults, urls = browser.new_page(**options), [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.add_init_script("onsecuritypolicyviolation = e => console.error(e.violatedDirective)")
    try:
        page.goto(url)
        yield page
    finally:
        page.close()
    assert not faults, faults
    usual = (f"{url}/page/", f"{url}/?model=", f"{url}/v1/chat/completions", "data:")
    assert {each for each in urls if not each.startswith(usual)} == {f"{url}/"}


def enter_key(page, key):
    page.fill("#key", key)
    page.press("#key", "Enter")


def set_field(page, name, value):
    """In Firefox, `fill` adds to what a number's box holds."""
    page.locator(f"[name={name}]").evaluate("(box, value) => box.value = value", value)


def send(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")


def say(page, text):
    """Returns the line under the reply."""
    endings = page.locator("#chat .ending")
    ending = endings.nth(endings.count())
    send(page, text)
    return ending.inner_text()


def add_to_chats(page, **fields):
    """Gives later chats fields for which the page has no box. `sent` lists them all."""
    script = """fields => {
        const plain = (window.plainFetch ??= fetch);
        window.sent ??= [];
        window.fetch = (path, options) => {
            if (!path.includes("chat")) return plain(path, options);
            sent.push({...JSON.parse(options.body), ...fields});
            return plain(path, {...options, body: JSON.stringify(sent.at(-1))});
        };
    }"""
    page.evaluate(script, fields)


def leave_replies_unfinished(page):
    """A tiny model ends too soon to be interrupted, so the end of its stream is held back."""
    script = """() => {
        const whole = fetch;
        window.fetch = async (path, options) => {
            const response = await whole(path, options);
            if (!path.includes("chat")) return response;
            const start = new Blob([(await response.text()).replace("data: [DONE]\\n\\n", "")]);
            const {readable, writable} = new TransformStream();
            start.stream().pipeTo(writable, {preventClose: true});
            options.signal.onabort = () => writable.abort(options.signal.reason);
            return new Response(readable);
        };
    }"""
    page.evaluate(script)
