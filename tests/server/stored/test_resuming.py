"""Batches under kills, on servers and offline."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from sapwood.cli.main import main
from sapwood.server.stored.lines import read_lines
from sapwood.storage.schema import FORMAT_VERSION
from tests.server.running import SMALL, Server, environment, wait_until, worker_of
from tests.server.stored.batching import URL, ended, records, request, start, when
from tests.storage import version_1

IDS = [str(place) for place in range(100)]
LINES = [request(each, max_tokens=8, ignore_eos=True) for each in IDS]


def sql(folder, statement):
    with closing(sqlite3.connect(folder / "store.sqlite3", timeout=60)) as connection:
        return connection.execute(statement).fetchall()


def test_a_batch_survives_a_full_queue_a_lost_worker_and_a_kill(model, tmp_path):
    folder = version_1.build(tmp_path / "store")
    flags = ["--file-storage-path", folder, "--served-model-name", version_1.MODEL]
    flags += ["--max-running-requests", "2", "--max-queued-requests", "0"]
    flags += ["--skip-server-warmup"]
    with ExitStack() as stack:
        first = stack.enter_context(Server(model, *flags))
        old = records(first, ended(first, version_1.BATCH_ID).output_file_id)
        assert (old[0], old[1]["custom_id"]) == (json.loads(version_1.RECORD), "ash")
        continued = {"previous_response_id": version_1.RESPONSE_ID, "max_output_tokens": 1}
        assert first.openai.responses.create(input="And?", **continued).usage.input_tokens

        with first.send(URL, prompt="Hog", n=2, max_tokens=4000, ignore_eos=True):
            first.wait_for(num_running=2)
            batch = when(first, start(first, LINES).id, lambda x: x.status == "in_progress")
            assert first.http.post(URL, json={"prompt": "Me too"}).status_code == 429
        when(first, batch.id, lambda batch: batch.request_counts.completed >= 3)
        os.kill(worker_of(first), signal.SIGKILL)
        wait_until(lambda: first.http.get("/health").status_code == 503)
        num_done = first.openai.batches.retrieve(batch.id).request_counts.completed
        when(first, batch.id, lambda batch: batch.request_counts.completed >= num_done + 3)

        # While the first server lives, even frozen, a second leaves its batch alone.
        worker = worker_of(first)
        os.kill(worker, signal.SIGSTOP)
        try:
            orphan = first.openai.responses.create(input="Hi", background=True)
            second = stack.enter_context(Server(model, *flags))
            assert second.openai.responses.retrieve(orphan.id).status == "in_progress"
            before = [json.loads(x) for (x,) in sql(folder, "SELECT record FROM results")]
            assert "resumes" not in second.output
            ((stored,),) = sql(folder, "SELECT batch FROM batches WHERE NOT is_finished")
            assert json.loads(stored)["made_with"]["--dtype"] == "float32"
            first.process.kill()
            first.process.wait()
        finally:
            os.kill(worker, signal.SIGKILL)

        batch = ended(second, batch.id)
        after = records(second, batch.output_file_id)
        assert batch.request_counts.to_dict() == {"total": 100, "completed": 100, "failed": 0}
        assert [each["custom_id"] for each in after] == IDS
        assert {each["response"]["body"]["usage"]["completion_tokens"] for each in after} == {8}
        # A body's id is random, so these were not computed again.
        assert 6 <= len(before) < len(after) and all(each in after for each in before)
        assert second.openai.responses.retrieve(orphan.id).status == "failed"


def test_a_newer_store_is_refused_before_any_model_is_looked_for(tmp_path):
    sql(version_1.build(tmp_path), f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    server = Server("no/model", "--file-storage-path", tmp_path)
    try:
        assert server.process.wait(180) == 1
    finally:
        server.stop()
    assert "upgrade Sapwood" in server.output.splitlines()[-1]
    assert "Traceback" not in server.output


def kill_halfway(command, source, target):
    with subprocess.Popen([*command, "--max-running-requests", "1"], env=environment()) as process:
        try:
            wait_until(lambda: target.exists() and target.read_bytes().count(b"\n") > 5, 180)
        finally:
            process.kill()


def write_as_if_killed(command, source, target):
    with source.open("rb") as file:
        lines = list(read_lines(file, 1 << 20, version_1.MODEL, None))[:6]
    results = [
        {"id": line.id, "custom_id": line.custom_id, "response": {}, "error": line.error and {}}
        for line in lines
    ]
    target.write_text("".join(json.dumps(x, separators=(",", ":")) + "\n" for x in results))


@pytest.mark.parametrize("interrupt", [write_as_if_killed, kill_halfway])
def test_generate_resumes(model, tmp_path, capsys, interrupt):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    alone = {"custom_id": "alone", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    source.write_text("\r\n".join(["{oops", *LINES, json.dumps(alone)]), encoding="utf-16")
    argv = ["generate", str(model), "--input", str(source), "--output", str(target), *SMALL]
    argv += ["--served-model-name", version_1.MODEL]
    command = [sys.executable, "-m", "sapwood", *argv]

    interrupt(command, source, target)
    *whole, last = target.read_bytes().splitlines(keepends=True)
    assert len(whole) < len(LINES)
    target.write_bytes(b"".join(whole) + last[:50])

    run = subprocess.run(command, env=environment(), cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1, run.stderr
    assert ("did not record" in run.stderr) == (interrupt is write_as_if_killed)
    assert "line 1: request: not valid JSON" in run.stderr
    assert f"101 of 102 requests answered ({len(whole) - 1} by an earlier run)" in run.stderr
    after = target.read_bytes().splitlines(keepends=True)
    assert [json.loads(each)["custom_id"] for each in after] == [None, *IDS, "alone"]
    assert set(whole[1:]) <= set(after)  # the first line failed, and ran again
    assert sorted(tmp_path.iterdir()) == [source, target]

    # With nothing left to do, and with another model's answers, no model is loaded.
    source.write_text("\n".join([*LINES, json.dumps(alone)]))
    assert main(argv) == 0 and target.read_bytes() == b"".join(after[1:])
    assert main([*argv, "--served-model-name", "other"]) == 1
    assert "another input or model" in capsys.readouterr().err
    assert main([*argv, "--kv-cache-dtype", "fp8_e5m2"]) == 1
    assert "--kv-cache-dtype: unset then, fp8_e5m2 now" in capsys.readouterr().err
    assert target.read_bytes() == b"".join(after[1:])


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("absent", "out", "absent: No such file"),
        ("empty", "out", "no requests"),
        ("in", "in", "is the input file"),
        ("in", "absent/out", "out: No such file"),
        ("in", ".", "Is a directory"),
    ],
)
def test_generate_checks_its_files_first(tmp_path, monkeypatch, capsys, source, target, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "in").write_text(LINES[0])
    assert main(["generate", "no/model", "--input", source, "--output", target]) == 1
    assert message in capsys.readouterr().err
