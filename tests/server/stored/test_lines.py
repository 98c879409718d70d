import io
import json

import pytest

from sapwood.server.stored.lines import read_lines

URL = "/v1/completions"


def line(custom_id, **changes):
    request = {
        "custom_id": custom_id,
        "method": "POST",
        "url": URL,
        "body": {"prompt": "森\u2028🌲"},
    }
    return json.dumps(request | changes, ensure_ascii=False)


def read(raw, endpoint=URL, salt=""):
    return list(read_lines(io.BytesIO(raw), 300, salt, endpoint))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("gap", ["\r\n", "\r", "\n\n \t\r\n", "\n\ufeff"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(encoding, gap):
    texts = [line("a"), line("b"), line("c")]
    clean, saved = read("\n".join([*texts, ""]).encode()), read(gap.join(texts).encode(encoding))
    assert [(x.id, x.custom_id, x.body, x.error) for x in saved] == [
        (x.id, x.custom_id, {"prompt": "森\u2028🌲"}, None) for x in clean
    ]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("{", "request: not valid JSON"),
        ("[1]", "request: must be a JSON object"),
        ('{"a":' * 65 + "1" + "}" * 65, "request: longer than"),
        ('{"a":' + "[" * 70 + "]" * 70 + "}", "request: nested"),
        ('{"custom_id": "\\ud80"}', "request: not valid JSON"),
        (b'{"custom_id": "caf\xe9"}', "request: not valid text"),
        (" " * 1000 + line("b"), "request: longer than"),
        (line(None), "custom_id: must be a string"),
        (line("a"), "custom_id: is that of line 1"),
        (line("b", method="GET"), "method: must be POST"),
        (line("b", url="/v1/chat/completions"), "url: must be the batch's"),
        (line("b", body=None), "body: must be an object"),
        (line("b", body={"stream": True}), "stream: a batch cannot"),
    ],
)
def test_a_bad_line_spoils_no_other(bad, message):
    bad = bad if isinstance(bad, bytes) else bad.encode()
    lines = read(b"\n".join([line("a").encode(), b"", bad, line("c").encode()]))
    assert [(each.number, each.error is None) for each in lines] == [
        (1, True),
        (3, False),
        (4, True),
    ]
    assert str(lines[1].error).startswith(message)


def test_a_body_alone_finds_its_route():
    bodies = [{"messages": [], "custom_id": "a"}, {"prompt": ""}, {"text": ""}, {"text": ""}, {}]
    lines = read("\n".join(map(json.dumps, bodies)).encode(), endpoint=None)
    assert [each.url for each in lines] == [
        "/v1/chat/completions",
        URL,
        "/generate",
        "/generate",
        "",
    ]
    assert (lines[0].custom_id, lines[0].body) == ("a", {"messages": []})
    assert "needs one of" in str(lines[-1].error)
    assert len({each.id for each in lines}) == len(lines)
