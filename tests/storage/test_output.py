from contextlib import closing

import pytest

from sapwood.protocol.errors import StartupError
from sapwood.storage.output import Output

IDS = [f"batch_req_{place}" for place in range(3)]
RECORDS = [f'{{"id":"{each}","text":"森🌲","error":null}}\n'.encode() for each in IDS]
UNASKED = b'{"id":"batch_req_9","error":null}\n'


def complete(path, overwrites=False, made_with=dict):
    """Returns the ids that had to be computed."""
    with closing(Output(path, IDS, overwrites, made_with)) as output:
        missing = [each for each in IDS if each not in output]
        for each in reversed(missing):
            output.add(each, RECORDS[IDS.index(each)])
        output.sort()
    assert path.read_bytes() == b"".join(RECORDS)
    return missing


def test_a_file_torn_at_any_byte_resumes(tmp_path):
    path = tmp_path / "out.jsonl"
    for length in range(len(RECORDS[0]) + 1):
        path.write_bytes(RECORDS[2] + RECORDS[0][:length])
        is_whole = length >= len(RECORDS[0]) - 1
        assert complete(path) == IDS[is_whole:2]
    assert list(tmp_path.iterdir()) == [path]


def test_errors_run_again_and_an_editors_changes_do_no_harm(tmp_path):
    path = tmp_path / "out.jsonl"
    text = (RECORDS[1] * 2).decode() + '\n{"id":"batch_req_0","error":{"line":1}}'
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert complete(path) == [IDS[0], IDS[2]]


def test_the_answer_to_a_deleted_line_is_set_aside(tmp_path):
    path = tmp_path / "out.jsonl"
    for times in 1, 2:
        path.write_bytes(UNASKED + RECORDS[0])
        assert complete(path) == IDS[1:]
        assert (tmp_path / "out.jsonl.earlier").read_bytes() == UNASKED * times


@pytest.mark.parametrize("content", [RECORDS[0] + b"My thesis\n", b"\n" + UNASKED])
def test_other_content_is_lost_only_on_request(tmp_path, content):
    path = tmp_path / "out.jsonl"
    path.write_bytes(content)
    with pytest.raises(StartupError, match=r"line 2 .*--overwrite"):
        complete(path)
    assert path.read_bytes() == content
    assert complete(path, overwrites=True) == IDS


def test_one_writer_at_a_time(tmp_path):
    with (
        closing(Output(tmp_path / "out", IDS, False, dict)),
        pytest.raises(StartupError, match="another"),
    ):
        complete(tmp_path / "out")
