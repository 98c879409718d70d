"""Whatever prevents a start is told in one line, with a non-zero exit."""

import json
import re
import socket
import subprocess
import sys

import pytest

from sapwood import __version__
from sapwood.cli.main import main
from tests.checkpoints import tiny_checkpoint
from tests.server.running import environment


def sapwood(*arguments):
    command = [sys.executable, "-m", "sapwood", *map(str, arguments)]
    offline = environment() | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=offline, timeout=180)


def refusal(*arguments):
    result = sapwood("serve", "--port", 0, "--device", "cpu", *arguments)
    assert result.returncode > 0 and result.stdout == ""
    (line,) = (each for each in result.stderr.splitlines() if " INFO Loading " not in each)
    assert line.startswith("sapwood: ")
    return line


def test_help_and_version():
    assert "serve" in sapwood("--help").stdout
    assert "--mem-fraction-static" in sapwood("serve", "--help").stdout
    assert __version__ in sapwood("--version").stdout
    assert sapwood().returncode == 2


@pytest.mark.parametrize(
    ("arguments", "culprit"),
    [
        ([], "--model-path"),
        (["a", "--model-path", "b"], "--model-path"),
        (["a", "--no-such-flag"], "--no-such-flag"),
        (["a", "--max-t", "many"], "--max-total-tokens"),
        (["a", "--dtype", "int3"], "--dtype"),
        (["a", "--port", "70000"], "--port"),
        (["a", "--ssl-certfile", __file__], "--ssl-certfile"),
    ],
)
def test_a_bad_flag(arguments, culprit):
    assert culprit in refusal(*arguments)


def said(capsys, *arguments):
    with pytest.raises(SystemExit):
        main(arguments)
    return "".join(capsys.readouterr())


def test_help_is_a_command_too(capsys):
    assert said(capsys, "help") == said(capsys, "--help")
    assert said(capsys, "help", "serve") == said(capsys, "serve", "--help")


def test_the_help_of_chat_has_no_flags_of_a_server(capsys):
    text = said(capsys, "chat", "--help")
    assert "--url" in text and "--port" not in text and "--show-prompts" not in text


def test_help_leads_with_a_few_flags(capsys):
    flags = re.findall(r"(?m)^  (--[\w-]+)", said(capsys, "serve", "--help"))
    assert flags[:3] == ["--host", "--port", "--api-key"] and flags.index("--config") < 10
    assert len(flags) == len(set(flags)) and "--schedule-policy" in flags


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("serve m --prot 80", "--port"),
        ("serve m -port 80", "--port"),
        ("serve m --tp_size 2", "--tp-size"),
        ("serve m --apikey=SECRET", "--api-key"),
        ("chat m --temprature 0", "--temperature"),
        ("chat --ulr x", "--url"),
        ("--verison", "--version"),
        ("--api-key=SECRET serve m", None),
        ("sevre m", "serve"),
        ("serve m --zzz", None),
    ],
)
def test_a_mistyped_word_gets_a_suggestion(capsys, words, meant):
    line = said(capsys, *words.split())
    assert re.findall(r"did you mean (\S+)\?", line) == [meant] * bool(meant)
    assert "SECRET" not in line


def test_chat_takes_an_address_only_as_its_url(capsys):
    assert main(["chat", "http://127.0.0.1:30000"]) == 1
    assert "put --url before it" in capsys.readouterr().err


def test_a_busy_port_is_found_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        line = refusal("./no-such-model", "--port", port)
    assert f"port {port}" in line and "in use" in line


@pytest.mark.parametrize("name", ["./no-such-folder", "no-such-owner/no-such-model"])
def test_a_missing_model(name):
    assert name in refusal(name)


def test_weight_updates_beyond_loopback_need_an_administrator(tmp_path):
    assert "--admin-api-key" in refusal(tmp_path, "--host", "0.0.0.0", "--enable-weight-updates")


def test_an_unknown_architecture(tmp_path):
    config = {"architectures": ["OakForCausalLM"], "model_type": "oak"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "the nearest that runs" in refusal(tmp_path)  # and not that it has no tokenizer


def test_too_little_memory(tmp_path):
    flags = ["--skip-tokenizer-init", "--mem-fraction-static", "1e-9"]
    assert "memory" in refusal(tiny_checkpoint(tmp_path), *flags)
