"""The page, in each browser, on a tiny model that reads images."""

import json
import os
import random
import re
import signal
from contextlib import ExitStack, contextmanager

import pytest

from tests.server.browsing import (
    add_to_chats,
    enter_key,
    leave_replies_unfinished,
    say,
    send,
    set_field,
    visit,
)
from tests.server.running import Server, wait_until, worker_of
from tests.vision.oracles import FAMILIES
from tests.vision.pictures import file_of, noise

KEY, ADMIN_KEY = "acorn-1234", "heartwood-5678"
SALT = "page-" + "0" * 32
HOSTILE = "</script><img src=x onerror=document.title='pwned'>"
STAMPED = "the oak at 09:4{} grows"
MARKDOWN = "# Oak\n3. **hard** `wood`\n\n![rings](/a.png) [bark](javascript:alert(1)) <img src=/b>"
MARKDOWN += "\n> [1]: /c"
PHONE = {"width": 360, "height": 700}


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


@pytest.fixture
def page(browser, keyed):
    flush(keyed)
    with visit(browser, keyed.url) as page:
        yield page


@contextmanager
def paused(server):
    server.http.post("/pause_generation", headers=bearer(ADMIN_KEY))
    try:
        yield
    finally:
        server.http.post("/continue_generation", headers=bearer(ADMIN_KEY))


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def flush(server):
    assert server.http.post("/flush_cache?timeout=60", headers=bearer(ADMIN_KEY)).is_success


def ask(server, text, **fields):
    params = {"max_new_tokens": 2, "ignore_eos": True}
    return server.post("/generate", text=text, sampling_params=params, **fields)["meta_info"]


def script(page, text):
    """Has the model write just that."""
    add_to_chats(page, ebnf=f"root ::= {json.dumps(text)}")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_others_text_needs_the_admin_key_and_stays_text(page, keyed, expect):
    ask(keyed, HOSTILE + STAMPED.format(1), rid=HOSTILE)
    meta = ask(keyed, HOSTILE + STAMPED.format(3))
    expect(page.locator("#status")).to_have_text("Needs a key")
    enter_key(page, "wrong")
    expect(page.locator("#key-problem")).to_have_text("The server does not accept this key.")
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

    page.click("#show-key")
    for key, problem in [("wrong", "does not accept"), ("", "Type or paste")]:
        enter_key(page, key)
        expect(page.locator("#key-problem")).to_contain_text(problem)
    page.reload()
    expect(page.locator("#privacy")).to_contain_text("You are an administrator")
    page.click("#show-key")
    page.click("#forget-key")
    expect(page.locator("#status")).to_have_text("Needs a key")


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
    page.check("#odds")
    page.fill("#schema", json.dumps({"enum": [f"{HOSTILE}森{end}" for end in "ab"]}))
    page.set_input_files(
        "#files", {"name": "a.png", "mimeType": "image/png", "buffer": file_of(noise(40, 50))}
    )
    expect(page.locator("#attached img")).to_have_count(1)
    assert re.match(r"\d+ tokens", say(page, HOSTILE))
    reply = page.locator(".tokens")
    assert json.loads(reply.text_content())[:-1] == f"{HOSTILE}森"
    assert page.text_content(".prose pre") == reply.text_content()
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
    set_field(page, "max_tokens", "0")
    page.uncheck("#scores")
    expect(page.locator("#chart-throughput small")).to_contain_text("peak")
    assert "cut at the limit" in say(page, "and?")
    expect(page.locator("mark.ours")).to_be_visible()
    expect(page.locator("#chart-hits strong")).to_have_text(re.compile(r"[1-9]\d*%"))
    expect(page.locator("#chart-latency strong")).to_have_text(re.compile(r"\d m?s"))

    page.set_viewport_size({"width": 1280, "height": 650})
    page.evaluate("document.querySelector('#settings').open = false; scrollTo(0, 0)")
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    page.set_viewport_size(PHONE)
    page.fill("#message", "")
    for part in ("#new-chat", "#chat", "#send"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    assert page.evaluate("[scrollY, document.documentElement.scrollWidth <= 360]") == [0, True]


def test_errors_are_in_the_pages_own_words_and_lose_no_message(page, expect):
    def refused(words):
        page.press("#message", "Enter")
        expect(page.locator("#outcome")).to_have_text(re.compile(words))
        assert page.input_value("#message").startswith("the oak")
        assert not page.locator(".turn").count()

    enter_key(page, KEY)
    page.fill("#message", "the oak")
    for name, value, words in [
        ("json_schema", "{oops", "^The reply's JSON Schema is not valid JSON"),
        ("top_p", "0", "^Top p must be a number above 0"),
    ]:
        set_field(page, name, value)
        refused(words)
        expect(page.locator(f"[name={name}]")).to_be_focused()
        set_field(page, name, "")
    page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": b"oak"})
    expect(page.locator("#attached img")).to_have_count(1)
    refused("^The conversation has an image that")
    page.press("#attached button", "Enter")
    expect(page.locator("#message")).to_be_focused()
    add_to_chats(page, messages=[{"role": "user", "content": "the oak " * 9000}])
    refused("^The conversation is too long for this model")


def test_only_stop_ends_a_request_and_it_leaves_no_empty_turn(page, keyed, expect):
    enter_key(page, KEY)
    script(page, "ash")
    with paused(keyed):
        page.fill("#message", "the oak")
        page.dblclick("#send")
        page.fill("#message", "and")
        press(page, "Enter")
        expect(page.locator("#status")).to_have_text("Paused")
        expect(page.locator("#chart-queue strong")).to_have_text("1")
        expect(page.locator(".pending")).to_have_text("Waiting for the first token")
        set_field(page, "top_p", "7")
        page.click("#stop")
        expect(page.locator("#outcome")).to_have_text("Stopped before the first token.")
        expect(page.locator("#message")).to_have_value("the oak\n\nand")
        wait_until(lambda: keyed.load()["num_waiting"] == 0)
    set_field(page, "top_p", "")
    add_to_chats(page, max_tokens=0)
    assert "no answer" in say(page, "the elm")
    script(page, "ash")
    say(page, "the yew")
    assert page.evaluate("sent.at(-1).messages.map(turn => turn.content[0].text)") == ["the yew"]

    leave_replies_unfinished(page)
    send(page, "and?")
    page.wait_for_selector("article:has(.pending) .prose p")
    press(page, "Escape")
    expect(page.locator(".ending").nth(2)).to_contain_text("stopped")
    assert page.locator(".prose p").all_text_contents() == ["ash", "ash"]


def test_a_reply_is_inert_markdown_and_outlasts_a_reload(page, keyed, expect, tmp_path):
    def check_reply():
        prose = page.locator(".prose:not(.reasoning)").first
        expect(prose.locator("h3")).to_have_text("Oak")
        expect(prose.locator("ol[start='3'] strong")).to_be_visible()
        expect(prose.locator("> p")).to_have_text(
            "Image: rings (/a.png) bark (javascript:alert(1)) <img src=/b>"
        )
        expect(prose.locator("blockquote")).to_have_text("[1]: /c")
        assert not prose.locator("a, img, [href], [src]").count()

    enter_key(page, KEY)
    script(page, MARKDOWN)
    say(page, "the oak")
    check_reply()
    set_field(page, "seed", "5")
    with paused(keyed):
        send(page, "and?")
        expect(page.locator(".pending")).to_be_visible()
        page.reload()
    check_reply()
    assert page.text_content(".tokens") == MARKDOWN
    assert [page.input_value(box) for box in ("#message", "[name=seed]")] == ["and?", "5"]

    # Of an image for which the tab has no room, only the words around it are kept.
    (tmp_path / "a.png").write_bytes(file_of(noise(40, 50)) + bytes(5 << 20))
    page.set_input_files("#files", tmp_path / "a.png")
    expect(page.locator("#attached img")).to_have_count(1)
    script(page, "ash")
    say(page, "and?")
    assert page.evaluate("sent[0].messages[1]") == {"role": "assistant", "content": MARKDOWN}
    page.reload()
    check_reply()
    expect(page.locator(".ending").last).to_contain_text("images too large to keep")
    page.click("#new-chat")
    page.reload()
    expect(page.locator("#chat .empty")).to_be_visible()


def test_no_markdown_makes_anything_that_could_run_or_fetch(page):
    texts = [
        "<script>alert(1)</script>\n\n<svg onload=alert(1)><style>@import '/a'</style>",
        "[a][b] ![c][b] </a> <a@b.c> <javascript:alert(1)>\n\n[b]: /a 'x\" onclick=\"y'",
        "[![a](data:image/png;base64,AA)](/a) &lt;img src=/a&gt;",
        "```x onclick=y\n<iframe src=/a>\n```\n|a|~~b~~|\n|-:|-|\n|![](/a)|<br>|\n***\n> - *a*",
        *(piece * 3000 for piece in ("[", "![a](", "> ", "*a **b ", "- ", "`a``", "\\(", "$a ")),
    ]
    script = """async texts => {
        const box = document.body.appendChild(document.createElement("div"));
        const { drawMarkdown } = await import(new URL("page/markdown.js", location));
        return texts.flatMap(text => {
            drawMarkdown(box, text);
            const names = node => [node.localName, ...node.getAttributeNames()];
            return [...box.querySelectorAll("*")].flatMap(names);
        });
    }"""
    tags = "p span pre code table thead tbody tr th td s hr blockquote ul li em"
    assert set(page.evaluate(script, texts)) == {*tags.split(), "class", "style"}


def test_latex_is_shown_as_it_was_written(page):
    formulas = [r"\(a*b*c \{d\}\)", "\\[\na \\\\ _b_\n\\]", r"$$\|a\|$$", r"$a\,*b*$", r"\(a"]
    others = {"$5 or **$6**": "$5 or $6", "$A/*b*/$C": "$A/b/$C", r"\* $a `b$`": "* $a b$"}
    script = """async texts => {
        const { drawMarkdown } = await import(new URL("page/markdown.js", location));
        return texts.map(text => {
            const box = document.createElement("div");
            drawMarkdown(box, text);
            for (const lineBreak of box.querySelectorAll("br")) lineBreak.replaceWith("\\n");
            return box.textContent;
        });
    }"""
    assert page.evaluate(script, [*formulas, *others]) == [*formulas, *others.values()]


def test_markdown_that_arrives_in_pieces_is_drawn_as_if_whole(page):
    pieces = ["a", "1. b", "2", "- c", "  d", "    e", "> f", "|g|h|", "|-|-|", "===", "```", "---"]
    rng, ends = random.Random(0), ["\n", "\n\n", "\r\n", "\r"]
    texts = ["".join(rng.choice(pieces) + rng.choice(ends) for _ in range(20)) for _ in range(20)]
    script = """async texts => {
        const { drawMarkdown } = await import(new URL("page/markdown.js", location));
        const growing = document.createElement("div");
        return texts.flatMap(text => [...text].map((_, end) => text.slice(0, end))).filter(text => {
            const whole = document.createElement("div");
            for (const box of [growing, whole]) drawMarkdown(box, text);
            return !growing.isEqualNode(whole);
        });
    }"""
    assert page.evaluate(script, texts) == []


def test_the_keyboard_reaches_everything_and_keeps_its_place(page, keyed, expect):
    focused, tip = page.locator(":focus"), page.locator("#tip")
    script(page, "the oak")
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type(f"{KEY}\n")
    expect(page.locator("#main")).to_be_visible()
    press(page, "Tab", "Space", "Tab", "Tab", "Tab", "a", "Enter")  # shows odds, and sends
    expect(page.locator(".ending")).to_be_visible()
    press(page, "Shift+Tab", "ArrowRight")
    expect(tip.locator(".taken code")).to_have_text(focused.text_content().replace(" ", "·"))
    press(page, "Escape")
    expect(tip).to_be_hidden()

    expect(page.locator(".limb")).to_have_count(1)
    page.focus("summary")
    press(page, "Tab", "ArrowDown")
    ask(keyed, "the elm", cache_salt="apart")
    expect(page.locator(".limb")).to_have_count(2)
    expect(tip).to_contain_text("tokens from 0")
    assert "limb" in focused.get_attribute("class")

    press(page, "Tab", "Home", "ArrowDown")
    number = focused.locator(".number").text_content()
    ask(keyed, "the yew")
    expect(page.locator(".visit").nth(2)).to_be_focused()
    press(page, "Enter")
    expect(page.locator(".visit[aria-pressed=true] .number")).to_have_text(number)
    press(page, "Shift+Tab", "Shift+Tab", "Enter")  # follows the latest again
    expect(page.locator("#visits")).to_be_focused()


def test_a_frozen_server_is_not_live_and_a_new_one_starts_afresh(browsers, expect, model):
    def all_show(selector, text):
        for page in pages:
            expect(page.locator(selector)).to_have_text(text)

    with ExitStack() as stack:
        with Server(model) as server:
            pages = [stack.enter_context(visit(each, server.url)) for each in browsers]
            server.post("/generate", text="oak", sampling_params={"min_new_tokens": 100})
            all_show(".visit .number", ["#1"])
            for page in pages:
                page.click(".visit")
            for pid in (server.process.pid, worker_of(server)):
                with frozen(pid):
                    all_show("#status", "No answer")
                all_show("#status", "Live")
        for page in pages:
            send(page, "the oak")
        all_show("#outcome", re.compile("^There is no connection"))
        all_show("#status", "No answer")

        # By the time that the pages look again, it has had more requests, but fewer tokens.
        for page in pages:
            page.evaluate(
                "Object.defineProperty(document, 'hidden', {value: true, writable: true})"
            )
        with Server(model, "--port", server.port) as server:
            lengths = [ask(server, text)["prompt_tokens"] for text in ("an old elm", "an ash")]
            for page in pages:
                page.evaluate("document.hidden = false")
            all_show(".visit .figure:not(.latency)", [f"{n} tok" for n in reversed(lengths)])
            all_show(".visit[aria-pressed=true] .number", "#2")
            all_show("#chart-throughput strong", "0")
            all_show("#chart-throughput small", "")
            for page in pages:
                line = page.get_attribute("#chart-throughput .line", "d")
                assert set(re.findall(r",(\S+)", line)) == {"40.00"}  # never below its axis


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


def test_the_bundled_library_comes_with_its_licence(keyed):
    version = re.search(r"markdown-it [\d.]+", keyed.http.get("/page/markdown-it.esm.min.mjs").text)
    assert version[0] in keyed.http.get("/page/markdown-it.LICENSE.txt").text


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
    with (
        Server(kind(tmp_path, **options).folder, "--enable-cache-report") as server,
        visit(browser, server.url) as page,
    ):
        hits = [ask(server, f"{shared}{n}{own}")["cached_tokens"] for n in range(2)]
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
        assert usage["prompt_tokens_details"]["cached_tokens"] > 64
