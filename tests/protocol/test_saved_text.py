import pytest

from sapwood.protocol.saved_text import decode_text

TEXT = "name: 森 🌲\n\nnote: a\u2028b\nport: 1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_reads_the_same(encoding, mark, line_end):
    assert decode_text((mark + TEXT.replace("\n", line_end)).encode(encoding)) == TEXT


@pytest.mark.parametrize("raw", [b"a\r\nb\r\ncaf\xe9\r\n", "a\nb\nc".encode("utf-16")[:-1]])
def test_bad_bytes_are_named_by_line(raw):
    with pytest.raises(ValueError, match="line 3 "):
        decode_text(raw)


def test_the_shortest_files():
    assert [decode_text(raw) for raw in (b"", b"a", b"a\0", b"\xff\xfe")] == ["", "a", "a", ""]
