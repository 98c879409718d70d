"""How engines start and end. Each start takes seconds, so a test checks several things."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading

import pytest

import sapwood
from sapwood.protocol.errors import StartupError, WorkerError

SHORT = {"max_new_tokens": 20, "ignore_eos": True}
ENDLESS = {"max_new_tokens": 8000, "ignore_eos": True}


def exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_bare_script_loads_no_torch_and_leaves_no_worker(small_model, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('the current folder is on the path')")
    script = tmp_path / "scripts" / "script.py"
    script.parent.mkdir()
    script.write_text(
        "import sys, sapwood\n"
        "assert 'numpy' not in sys.modules\n"
        f"engine = sapwood.Engine(model_path={small_model!r}, max_total_tokens=8192)\n"
        f"stream = engine.generate('oak', {ENDLESS}, stream=True)\n"
        "next(stream)\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()\n"
        "print(engine._core.worker_pid)\n"
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path)
    assert (run.returncode, run.stderr) == (0, "")
    assert not exists(int(run.stdout))


def test_the_workers_death_reaches_every_caller(start_engine):
    async def main(engine):
        stream = engine.generate("oak", ENDLESS, stream=True)
        async_stream = await engine.async_generate("oak", ENDLESS, stream=True)
        await anext(async_stream)
        pid = engine._core.worker_pid
        os.kill(pid, signal.SIGSTOP)  # so that the next two find it not reading
        large = engine.generate(None, SHORT, [[5] * 4000] * 300, stream=True)
        threading.Timer(0.1, os.kill, (pid, signal.SIGKILL)).start()
        for wait in engine.get_server_info, lambda: [*stream], lambda: [*large]:
            with pytest.raises(WorkerError, match="SIGKILL"):
                wait()
        with pytest.raises(WorkerError, match="SIGKILL"):
            [event async for event in async_stream]
        with pytest.raises(WorkerError, match="SIGKILL"):
            engine.generate("oak")

    with start_engine() as engine:
        asyncio.run(main(engine))


def test_ids_only_increments_seeding_and_both_ways_to_end(start_engine):
    settings = {"random_seed": 5, "skip_tokenizer_init": True}
    with start_engine(**settings) as engine:
        plain = [engine.generate(input_ids=[5], sampling_params=SHORT) for _ in range(2)]
        unfinished = engine.generate(input_ids=[5], sampling_params=ENDLESS, stream=True)
    assert "text" not in plain[0]
    assert plain[0]["output_ids"] != plain[1]["output_ids"]
    assert not exists(engine._core.worker_pid)
    for call in engine.flush_cache, lambda: [*unfinished]:
        with pytest.raises(WorkerError, match="shut down"):
            call()
    engine.shutdown()

    engine = start_engine(**settings, incremental_streaming_output=True, stream_interval=4)
    pid = engine._core.worker_pid
    stream = engine.generate(input_ids=[5], sampling_params=SHORT, stream=True)
    del engine  # the stream keeps the worker alive
    pieces = [event["output_ids"] for event in stream]
    assert [each for piece in pieces for each in piece] == plain[0]["output_ids"]
    assert all(len(piece) >= 4 for piece in pieces[1:-1])
    gc.collect()
    assert not exists(pid)


def test_a_failed_start_is_one_line(tmp_path):
    with pytest.raises(StartupError, match=r"\A[^\n]*does not exist\Z"):
        sapwood.Engine(tmp_path / "missing")
    with pytest.raises(StartupError, match=r"\A[^\n]*config\.json[^\n]*\Z"):
        sapwood.Engine(server_args=sapwood.ServerArgs(tmp_path, skip_tokenizer_init=True))
    with pytest.raises(ValueError, match="server_args"):
        sapwood.Engine(server_args=sapwood.ServerArgs(tmp_path), dtype="float32")
