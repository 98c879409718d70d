from pathlib import Path

import pytest

from sapwood.cli.flags_page import flags_page
from sapwood.protocol.errors import StartupError
from sapwood.srt.server_args import ServerArgs, prepare_server_args

MANUAL = Path(__file__).parents[2] / "docs" / "flags.md"


def test_the_model_may_be_positional():
    expected = ServerArgs(model_path="m", port=1)
    assert prepare_server_args(["m", "--port", "1"]) == expected
    assert prepare_server_args(["--model-path", "m", "--port", "1"]) == expected


def test_the_manual_is_current():
    is_current = MANUAL.read_text() == flags_page()
    assert is_current, "run: python -m sapwood.cli.flags_page > docs/flags.md"


CONFIG = """\
# A comment, with an å.
model: grove/tiny
port: 8000
--mem-fraction-static: 5e-1
tensor_parallel_size: 1
weight-version: 1.10
api-key: 012345
enable-metrics: true
disable-radix-cache: false
revision: ~
allowed-origins: [a, b]
preferred-sampling-params: {top_k: 3}

default-chat-template-kwargs: '{"mood": "calm"}'"""


def from_config(tmp_path, content, *flags):
    (tmp_path / "config.yaml").write_bytes(content)
    return prepare_server_args(["--config", str(tmp_path / "config.yaml"), *flags])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_config_file_says_what_flags_do(tmp_path, encoding, line_end):
    flags = "grove/tiny --port 8000 --mem-frac 0.5 --weight-version 1.10 --api-key 012345 "
    flags += '--enable-metrics --allowed-origins a b --preferred-sampling-params {"top_k":3} '
    flags += '--default-chat-template-kwargs {"mood":"calm"}'
    content = CONFIG.replace("\n", line_end).encode(encoding)
    assert from_config(tmp_path, content) == prepare_server_args(flags.split())


def test_the_command_line_wins_even_with_a_default(tmp_path):
    settings = from_config(tmp_path, CONFIG.encode(), "other", "--port", "30000")
    assert (settings.model_path, settings.port, settings.enable_metrics) == ("other", 30000, True)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"port: 1\nprot: 2", "line 2: prot: no such setting; did you mean port"),
        (b"model: a\nmodel-path: b", "line 2: model_path is set a second time"),
        (b'port: 1\napi-key: "SECRET', "line 2: not valid YAML"),
        (b"api-key: [SECRET]", "--api-key: must be a string"),
        (b"api-key:SECRET", "must hold a flag and its value"),
        (b"port: many", "--port: must be an integer"),
        (b"port: 1\nhost: \xff", "line 2"),
        (b"enable-lora: !!python/name:os.getcwd ''", "line 1: not valid YAML"),
    ],
)
def test_a_bad_config_file(tmp_path, content, problem):
    with pytest.raises(StartupError, match=problem) as caught:
        from_config(tmp_path, content, "m")
    assert "SECRET" not in str(caught.value)
