"""`sapwood bench` on the real engine and the real server."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from sapwood.bench import offline
from sapwood.bench.ceilings import Ceilings
from sapwood.bench.results import BenchError
from sapwood.bench.workloads import build
from sapwood.cli.main import main
from sapwood.models.config import read_config
from sapwood.protocol.messages import Profile
from sapwood.protocol.settings import ServerArgs
from tests.checkpoints import tiny_checkpoint

CEILINGS = Ceilings("a device", 1e10, 1e11)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("tiny"))
    return ServerArgs(folder, skip_tokenizer_init=True, device="cpu", max_total_tokens=1024)


@pytest.fixture(scope="module")
def engine(settings):
    engine, _ = offline.start_engine(settings)
    with engine:
        yield engine


def test_a_folder_with_only_a_config(settings, tmp_path, capsys):
    shape, file = tmp_path / "shape", tmp_path / "report.json"
    shape.mkdir()
    shutil.copy(f"{settings.model_path}/config.json", shape)
    flags = "--device cpu --context-length 256 --workloads single,4x32+8 --runs 3 --profile"
    assert main(["bench", str(shape), "--json", str(file), *flags.split()]) == 0

    output, report = capsys.readouterr().out, json.loads(file.read_text())
    assert "random weights and no tokenizer" in output
    assert re.search(r"single +skipped: it needs 640 tokens .* 256", output)
    assert re.search(r"4x32\+8 +\d+\.\d+ .*%", output)
    assert report["settings"]["load_format"] == "dummy"
    assert report["settings"]["speculative_algorithm"] == "none"
    assert 1e8 < report["ceilings"]["bytes_per_s"] < 1e13
    assert 1e8 < report["ceilings"]["flops"] < 1e15
    assert report["first_reply_s"] > 0
    _, result = report["results"]
    assert result["seconds"] == sorted(result["runs_s"])[1]
    assert result["output_tokens_per_s"] == 32 / result["seconds"]
    assert 0 < result["roofline_share"] == result["roofline_s"] / result["seconds"] < 1


def test_each_run_meets_a_cold_cache(engine, settings, monkeypatch):
    replies, generate = [], engine.generate

    def record(**request):
        replies.append(generate(**request))
        return replies[-1]

    monkeypatch.setattr(engine, "generate", record)
    offline.measure(engine, "1x200+2", read_config(settings.split()[1]), CEILINGS, runs=3)
    assert [reply["meta_info"]["cached_tokens"] for (reply,) in replies] == [0, 0, 0]


@pytest.mark.parametrize("name", ["n16", "filtered"])
def test_the_engine_takes_each_workloads_sampling(engine, name):
    work = build(name, vocab_size=256)
    small = replace(work, prompts=[prompt[:20] for prompt in work.prompts[:2]], new_tokens=[2, 3])
    assert offline.time_run(engine, small) > 0  # it checks the counts


def test_a_request_larger_than_the_pool_is_skipped(engine, settings):
    result = offline.measure(engine, "prefill", read_config(settings.split()[1]), CEILINGS)
    assert "the limit is 1,024" in result.skipped


def test_a_short_reply_spoils_the_measurement(engine, monkeypatch):
    generate = engine.generate

    def stop_early(sampling_params, **request):
        return generate(sampling_params=[{"max_new_tokens": 1}], **request)

    monkeypatch.setattr(engine, "generate", stop_early)
    with pytest.raises(BenchError, match="1 tokens, not 4"):
        offline.time_run(engine, build("1x8+4", vocab_size=256))


def test_a_profile_gives_the_idle_share(engine, monkeypatch):
    monkeypatch.setattr(engine, "start_profile", lambda: None)
    monkeypatch.setattr(engine, "stop_profile", lambda: Profile(2.0, 1.5, [("attend", 7, 1.5)]))
    use = offline.profile_run(engine, build("1x8+2", vocab_size=256), plain_s=60)
    assert (use.idle_share, use.kernels[0].launches) == (0.25, 7)


def test_loading_our_own_server(smollm, tmp_path):
    folder, file = tiny_checkpoint(tmp_path / "tiny", tokenizer_from=smollm), tmp_path / "r.json"
    command = [sys.executable, "-m", "sapwood.launch_server", "--model-path", folder]
    command += ["--port", "0", "--device", "cpu", "--context-length", "512"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[2] for line in server.stdout if line.startswith("Ready at"))
            flags = "--workloads 6x40+12,single --concurrency 3"
            assert main(["bench", "--url", url, "--json", str(file), *flags.split()]) == 0
        finally:
            server.terminate()
    result, single = json.loads(file.read_text())["results"]
    assert (result["output_tokens"], result["num_failed"], result["num_without_usage"]) == (
        72,
        0,
        0,
    )
    assert 0 < result["first_token"]["median_s"] < result["seconds"]
    assert "the limit is 512" in single["skipped"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--model-path"),
        ("./oak --workloads single,huge", "--workloads: unknown workload 'huge'.*prefill"),
        ("./oak --workloads 0x5+5", "--workloads"),
        ("./oak --port 8000", "--port is a server's flag.*--url"),
        ("./oak --enable-cache-report", "--enable-cache-report is a server's flag"),
        ("./oak --profile-dir traces", "--profile-dir is a server's flag"),
        ("./oak --rate 3", "--rate needs --url"),
        ("./oak --json /no/such/folder/report.json", "--json: cannot write"),
        ("./oak", "folder ./oak does not exist"),
        ("--url oak --profile", "--profile has no effect with --url"),
        ("--url oak --dtype float16", "--dtype has no effect with --url"),
        ("--url oak", "--url: the URL must look like"),
    ],
)
def test_mistakes_get_one_line(capsys, flags, message):
    assert main(["bench", *flags.split()]) == 1
    assert re.fullmatch(f"sapwood: .*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize("flags", ["--runs 0", "--rate nan", "--input-len 1.5"])
def test_sizes_must_be_positive(capsys, flags):
    with pytest.raises(SystemExit):
        main(["bench", "./oak", *flags.split()])
    assert f"{flags.split()[0]}: must be a positive" in capsys.readouterr().err
