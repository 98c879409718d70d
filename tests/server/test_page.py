"""The page, in Chromium, on a tiny model that reads images."""

import json
import re
import shutil

import pytest

from tests.server.running import Server, wait_until
from tests.vision.oracles import FAMILIES
from tests.vision.pictures import file_of, noise

KEY, ADMIN_KEY = "acorn-1234", "heartwood-5678"
SALT = "page-" + "0" * 32
HOSTILE = "</script><img src=x onerror=document.title='pwned'>"
STAMPED = "the oak at 09:4{} grows"
# Without these Chromium calls its maker's hosts.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    """Its own client holds the ordinary key."""
    kind, options = FAMILIES["llava"]
    folder = kind(tmp_path_factory.mktemp("page"), **options).folder
    flags = ["--api-key", KEY, "--admin-api-key", ADMIN_KEY, "--show-prompts"]
    with Server(folder, *flags, "--served-model-name", HOSTILE) as server:
        server.http.headers.update(bearer(KEY))
        yield server
        server.assert_unharmed()


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    api.expect.set_options(timeout=60_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*QUIET, "--disable-gpu"])


@pytest.fixture
def expect(browser):
    return pytest.importorskip("playwright.sync_api").expect


@pytest.fixture
def page(browser, keyed):
    """It must raise nothing, break no rule of its policy, and ask no other host."""
    flush(keyed)
    page, faults, urls = browser.new_page(), [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: "status of 40" in line.text or faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(keyed.url)
    yield page
    page.close()
    assert not faults
    assert all(url.startswith((keyed.url, "data:")) for url in urls)


def flush(server):
    assert server.http.post("/flush_cache?timeout=60", headers=bearer(ADMIN_KEY)).is_success


def ask(server, text, **fields):
    params = {"max_new_tokens": 2, "ignore_eos": True}
    return server.post("/generate", text=text, sampling_params=params, **fields)["meta_info"]


def enter_key(page, key):
    page.fill("#key", key)
    page.press("#key", "Enter")


def say(page, text):
    """Returns the line under the reply."""
    footers = page.locator("#chat > p:not(.empty)")
    footer = footers.nth(footers.count())
    page.fill("#message", text)
    page.press("#message", "Enter")
    return footer.inner_text()


def test_others_text_needs_the_admin_key_and_stays_text(page, keyed, expect):
    ask(keyed, HOSTILE + STAMPED.format(1), rid=HOSTILE)
    meta = ask(keyed, HOSTILE + STAMPED.format(3))
    expect(page.locator("#status")).to_have_text("Needs a key")
    enter_key(page, "wrong")
    expect(page.locator("#status")).to_have_text("Wrong key")
    expect(page.locator("#main")).to_be_hidden()

    enter_key(page, KEY)
    cached, total = meta["cached_tokens"], meta["prompt_tokens"]
    expect(page.locator("#departure")).to_have_text(
        f"{cached} of {total} tokens were cached. "
        f"It left the nearest cached prompt at token {cached}."
    )
    expect(page.locator(".limb")).to_have_count(3)
    expect(page.locator(".limb.shared")).to_have_count(1)
    assert "grows" not in page.content()

    page.click("#show-key")
    enter_key(page, ADMIN_KEY)
    expect(page.locator("mark.ours")).to_have_text("3 grows")
    expect(page.locator("mark.theirs")).to_contain_text("1 grows")
    expect(page.locator(".limb.shared text")).to_contain_text("</script><img")
    expect(page.locator("#model")).to_contain_text(HOSTILE)
    page.locator(".visit").nth(1).click()
    expect(page.locator("#departure p")).to_have_text(
        f"0 of {total} tokens were cached. Nothing that it starts with was cached when it began."
    )
    expect(page.locator(".visit[aria-pressed=true]")).to_have_attribute("title", HOSTILE)
    assert (page.title(), page.locator("main img").count()) == ("Sapwood", 0)

    page.evaluate("window.fallen = 0; addEventListener('animationend', () => fallen++, true)")
    flush(keyed)
    expect(page.locator(".limb")).to_have_count(0)
    assert page.evaluate("fallen") == 3


def test_leaves_too_close_for_a_label_above_have_it_at_their_tips(page, keyed, expect):
    page.set_viewport_size({"width": 1366, "height": 900})
    for first in "ab":
        for second in "cdefghi":
            ask(keyed, f"{first} {second} the oak grows")
    enter_key(page, ADMIN_KEY)
    labels = page.locator(".limb:not(.shared) text").filter(has_text="the oak")
    expect(labels).to_have_count(14)
    assert page.locator("#tree").evaluate("box => box.scrollWidth <= box.clientWidth")


def test_the_playground(page, keyed, expect):
    enter_key(page, KEY)
    page.click("summary")
    page.fill("#schema", "{oops")
    assert "not JSON" in say(page, "the oak")
    expect(page.locator("#message")).to_have_value("the oak")
    page.fill("#schema", json.dumps({"enum": [f"{HOSTILE}森{end}" for end in "ab"]}))
    page.fill("[name=top_p]", "0")
    assert say(page, "the oak").startswith("top_p: ")

    page.fill("[name=top_p]", "")
    page.set_input_files(
        "#files", {"name": "a.png", "mimeType": "image/png", "buffer": file_of(noise(40, 50))}
    )
    expect(page.locator("#attached img")).to_have_count(1)
    assert re.match(r"\d+ tokens", say(page, HOSTILE))
    reply = page.locator(".turn.assistant").last
    assert json.loads(reply.text_content())[:-1] == f"{HOSTILE}森"
    assert "森" in "".join(reply.locator(".forced").all_text_contents())
    free = reply.locator(".token:not(.forced)").last
    assert re.search("[ab]", free.text_content())
    assert 0 < float(free.evaluate("node => node.style.getPropertyValue('--doubt')")) <= 1
    free.hover()
    expect(page.locator("#tip .odds.taken")).to_have_count(1)
    expect(page.locator(".turn.user").last).to_have_text(HOSTILE)
    expect(page.locator(".limb text").first).to_contain_text("▣")  # its own, without the admin key
    assert (page.title(), page.locator("main img").count()) == ("Sapwood", 1)

    # The conversation goes on, image and all, and the charts see it.
    page.fill("#schema", "")
    page.fill("[name=max_tokens]", "0")
    page.uncheck("#colours")
    expect(page.locator("#chart-throughput small")).to_contain_text("peak")
    assert "cut at the limit" in say(page, "and?")
    expect(page.locator("mark.ours")).to_be_visible()
    expect(page.locator("#chart-hits strong")).to_have_text(re.compile(r"[1-9]\d*%"))
    expect(page.locator("#chart-latency strong")).to_have_text(re.compile(r"\d m?s"))

    page.set_viewport_size({"width": 1280, "height": 650})
    page.evaluate("document.querySelector('#settings').open = false; scrollTo(0, 0)")
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_stop_ends_the_request(page, keyed, expect):
    enter_key(page, KEY)
    keyed.http.post("/pause_generation", headers=bearer(ADMIN_KEY))
    try:
        page.fill("#message", "the oak")
        page.click("#send")
        expect(page.locator("#status")).to_have_text("Paused")
        expect(page.locator("#chart-queue strong")).to_have_text("1")
        page.click("#send")
        expect(page.locator("#chat .note")).to_have_text("stopped")
        wait_until(lambda: keyed.load()["num_waiting"] == 0)
    finally:
        keyed.http.post("/continue_generation", headers=bearer(ADMIN_KEY))


def test_a_salt_opens_its_own_prompts_and_no_others(keyed):
    flush(keyed)
    ask(keyed, "my oak", cache_salt=SALT)
    for digit in "13":
        ask(keyed, STAMPED.format(digit), cache_salt="tenant", rid=f"secret-{digit}")
    for salt in (SALT, None):
        told = json.dumps(keyed.post("/page/state", salt=salt))
        assert ("my oak" in told, "grows" in told, "secret" in told) == (bool(salt), False, False)
    assert keyed.http.post("/page/state", json={"salt": "tenant"}).status_code == 400
    assert keyed.http.get("/page/..%2Froutes.py").status_code == 404


def test_another_sites_page_reads_no_prompts(model):
    with Server(model, "--show-prompts") as server:
        ask(server, STAMPED.format(1))
        for origin, host in [
            ("localhost", "localhost"),
            ("other.example", "localhost"),
            ("other.example", "other.example"),
        ]:
            headers = {"Origin": f"http://{origin}", "Host": host}
            told = server.http.post("/page/state", headers=headers).text
            assert ("grows" in told) == (origin == "localhost")


def test_without_the_flag_not_even_an_administrator_reads_prompts(server):
    text = STAMPED.format(1)
    reasons = []
    for fields in ({}, {}, {"return_logprob": True, "logprob_start_len": 1}):
        ask(server, text, cache_salt="no flag", **fields)
        state = server.post("/page/state")
        reasons.append(state["departure"]["reason"])
        assert state["cache"]["branches"] and "grows" not in json.dumps(state)
    assert reasons == ["extended", "whole", "scored"]


@pytest.mark.long
def test_a_recurrent_model_shows_its_resume_points_and_what_it_missed(browser, expect, tmp_path):
    kind, options = FAMILIES["qwen3.5"]
    shared, own = "oak and ash " * 12, " and thorn" * 12
    with Server(kind(tmp_path, **options).folder, "--enable-cache-report") as server:
        page, faults = browser.new_page(), []
        page.on("pageerror", lambda error: faults.append(str(error)))
        hits = [ask(server, f"{shared}{n}{own}")["cached_tokens"] for n in range(2)]
        page.goto(server.url)
        expect(page.locator("#departure")).to_contain_text("no state or window there")
        expect(page.locator(".limb .unresumed:not([d=''])")).to_have_count(1)
        expect(page.locator(".limb .points:not([d=''])")).to_have_count(3)
        expect(page.locator("#legend-points")).to_be_visible()
        num_matched = server.post("/page/state")["departure"]["num_matched"]
        assert [*hits, ask(server, f"{shared}2{own}")["cached_tokens"]] == [0, 0, num_matched]

        for n in range(2):
            turns = [
                {"role": "system", "content": own},
                {"role": "user", "content": f"{n}{shared}"},
            ]
            usage = server.post("/v1/chat/completions", messages=turns, max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > 64 and not faults
        page.close()
