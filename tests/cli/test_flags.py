import json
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
allowed-origins: ["app://a", "app://b"]
preferred-sampling-params: {top_k: 3}

default-chat-template-kwargs: '{"mood": "calm"}'"""


def from_config(tmp_path, content, *flags):
    (tmp_path / "config.yaml").write_bytes(content)
    return prepare_server_args(["--config", str(tmp_path / "config.yaml"), *flags])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_config_file_says_what_flags_do(tmp_path, encoding, line_end):
    flags = "grove/tiny --port 8000 --mem-frac 0.5 --weight-version 1.10 --api-key 012345 "
    flags += "--enable-metrics --allowed-origins app://a app://b "
    flags += '--preferred-sampling-params {"top_k":3} '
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
        (b"api-key: {SECRET: 1}", "--api-key: must be strings"),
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


@pytest.mark.parametrize(
    "line",
    [
        *("api-key:", "api-key: #Xk29sLq", "api-key: &Xk29sLq", "api-key: !Xk29sLq", "api-key: ~"),
        *("api-key: ''", "api-key: []", "api-key: [oak, ~]", "api-key:\n  -", "api-key: ' '"),
        *("api-key: $SAPWOOD_API_KEY", "api-key: $(KEY)", "api-key: '{{key}}'", "api-key: [a, a]"),
        *("api-key: Bearer Xk29sLq", "api-key: Xk29sLq, oak"),
        *("admin-api-key:", "ssl-certfile:", "load-dirs: []", "port:", "host: ''"),
        *("allowed-origins: grove.example", "allowed-media-domains: https://grove.example"),
    ],
)
def test_a_slip_never_passes_for_the_default(tmp_path, line):
    name = line.partition(":")[0]
    with pytest.raises(StartupError, match=name.replace("-", ".")) as caught:
        from_config(tmp_path, line.encode(), "m")
    assert "Xk29sLq" not in str(caught.value)


def test_variables_in_a_config_file(tmp_path, monkeypatch):
    for name, value in {"KEYS": "#oak", "PORT": "81", "ON": "true", "BLANK": ""}.items():
        monkeypatch.setenv(name, value)
    lines = (
        "api-key: [ash, '${KEYS}']\nport: ${PORT}\nenable-metrics: ${ON}\n"
        "weight-version: $${PORT}-${PORT}\npreferred-sampling-params:\n  top_k: ${PORT}"
    )
    expected = {"port": 81, "enable_metrics": True, "weight_version": "${PORT}-81"}
    expected["preferred_sampling_params"] = {"top_k": 81}
    assert from_config(tmp_path, lines.encode(), "m") == ServerArgs(
        "m", api_key=["ash", "#oak"], **expected
    )
    for value in "${BLANK}", "${NO_SUCH_VARIABLE}", "${KEYS", "${KEYS:-oak}":
        with pytest.raises(StartupError, match="line 1: "):
            from_config(tmp_path, f"api-key: {value}".encode(), "m")


@pytest.mark.parametrize("layout", [{}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_a_config_file_as_json_dumps_writes_it(tmp_path, layout):
    given = {
        "served_model_name": "oak 🌳/\t",
        "mem_fraction_static": 1e-05,
        "revision": None,
        "preferred_sampling_params": {"min_p": 1e-05, "temperature": 1e20, "stop": ["🌳", "1e5"]},
    }
    assert from_config(tmp_path, json.dumps(given, **layout).encode(), "m") == ServerArgs(
        "m", **given
    )


def test_where_keys_come_from(tmp_path, monkeypatch):
    def keys(flags):
        settings = prepare_server_args(flags.split())
        assert settings.model_path == "m"
        return settings.api_key

    assert keys("m --api-key a b") == keys("m --api-key a --api-key b") == ("a", "b")
    assert keys("--api-key a m") == ("a",)
    assert keys("--api-key a m --api-key b") == keys("--api-key a --api-key b m") == ("a", "b")
    repeated = ["--api-key", "a", "--api-key", "b"]
    assert from_config(tmp_path, b"model: m", *repeated).api_key == ("a", "b")
    for flags in "--api-key a b", "--api-key a b --api-key c":
        with pytest.raises(StartupError, match="before --api-key"):
            from_config(tmp_path, b"model: m", *flags.split())
    with pytest.raises(SystemExit):
        keys("m --api-key")  # as under a variable that is not set
    monkeypatch.setenv("SAPWOOD_API_KEY", "c, d\n")
    assert (keys("m"), keys("m --api-key a")) == (("c", "d"), ("a",))
    for flags in "m --api-key Bearer a", "m --api-key a, b":
        with pytest.raises(StartupError, match="keys alone"):
            keys(flags)
    monkeypatch.setenv("SAPWOOD_API_KEY", "a long key")
    with pytest.raises(StartupError, match="without spaces"):
        keys("m")
    monkeypatch.setenv("SAPWOOD_API_KEY", "")
    assert keys("m --api-key a") == ("a",)
    with pytest.raises(StartupError, match="SAPWOOD_API_KEY is empty"):
        keys("m")
