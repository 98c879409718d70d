import argparse
import dataclasses
import json
from pathlib import Path

import msgspec
import pytest

from sapwood.protocol.settings import ModelSettings, ServerArgs, ServerSettings, options


def parse(line):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return ServerArgs.from_cli_args(parser.parse_args(line.split()))


def test_flags_and_keywords_share_their_defaults():
    settings = ServerArgs(model_path="m")
    assert parse("--model-path m") == settings
    assert (settings.tokenizer_path, settings.served_model_name) == ("m", "m")
    assert settings.url() == "http://127.0.0.1:30000"


def test_none_means_the_default():
    nones = {option.name: None for option in options()}
    assert ServerArgs(**{**nones, "model_path": "m"}) == ServerArgs("m")


def test_aliases_and_prefixes():
    settings = parse("--model m --mem-frac 0.5 --schedule-heuristic fcfs --stream-output")
    assert settings == ServerArgs(
        model="m", mem_fraction_static=0.5, schedule_heuristic="fcfs", stream_output=True
    )
    assert (settings.schedule_policy, settings.incremental_streaming_output) == ("fcfs", True)


def test_values_are_kept_in_one_spelling():
    settings = ServerArgs(
        Path("folder"),
        dtype="half",
        log_level="WARN",
        mem_fraction_static=1,
        json_model_override_args={"num_hidden_layers": 2},
    )
    assert (settings.model_path, settings.dtype) == ("folder", "float16")
    assert settings.log_level == "warning"
    assert isinstance(settings.mem_fraction_static, float)
    assert json.loads(settings.json_model_override_args) == {"num_hidden_layers": 2}


def test_url_brackets_an_ipv6_host():
    assert ServerArgs("m", host="::1", port=80).url() == "http://[::1]:80"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_path", ""),
        ("model_path", 3),
        ("port", 65536),
        ("port", "80"),
        ("port", True),
        ("dtype", "int8"),
        ("mem_fraction_static", 0),
        ("mem_fraction_static", 1.5),
        ("mem_fraction_static", float("nan")),
        ("schedule_conservativeness", float("inf")),
        ("max_running_requests", 4097),
        ("max_total_tokens", 0),
        ("max_total_tokens", 2**64),
        ("stream_interval", 1.0),
        ("disable_radix_cache", "no"),
        ("attention_backend", "tritton"),
        ("json_model_override_args", "{"),
        ("json_model_override_args", "[]"),
        ("json_model_override_args", {"key": object()}),
        ("cuda_graph_bs", ["1"]),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name}: "):
        ServerArgs(**{"model_path": "m", name: value})


def test_an_unknown_keyword_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"max_total_token: .*did you mean max_total_tokens"):
        ServerArgs("m", max_total_token=5)


def test_contradictions_are_refused():
    with pytest.raises(ValueError, match=r"^disable_flashinfer: "):
        ServerArgs("m", disable_flashinfer=True, attention_backend="flashinfer")
    with pytest.raises(ValueError, match=r"^schedule_heuristic: "):
        ServerArgs("m", schedule_policy="lpm", schedule_heuristic="fcfs")


@pytest.mark.parametrize(
    ("flags", "meaning"),
    [
        ("--schedule-policy dfs-weight", {}),
        ("--attention-backend fa3", {}),
        ("--disable-flashinfer", {"attention_backend": "triton"}),
        ("--disable-flashinfer-sampling", {"sampling_backend": "pytorch"}),
        ("--page-size 1", {}),
        ("--cuda-graph-bs 1 2 4", {}),
        ("--disable-cuda-graph-padding", {}),
        ("--torch-compile-max-bs 32", {}),
        ("--max-num-reqs 8", {}),
        ("--grammar-backend xgrammar", {}),
        ("--additional-ports 1 2", {}),
    ],
)
def test_a_replaced_flag_warns_once_however_it_is_copied(flags, meaning, caplog):
    settings = parse(f"--model-path m {flags}")
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(settings), type=ServerArgs)
    assert settings == sent == dataclasses.replace(settings) == ServerArgs("m", **meaning)
    (warning,) = caplog.messages
    assert warning.startswith(flags.split()[0])


def test_a_lacking_feature_may_be_asked_for_nothing(caplog):
    flags = "--tp 1 --dp 1 --ep-size 1 --nnodes 1 --kv-cache-dtype auto --lora-paths"
    assert parse(f"--model m {flags} --cpu-offload-gb 0 --gpu-id-step 1") == ServerArgs("m")
    assert ServerArgs("m", tensor_parallel_size=1, lora_paths=[]) == ServerArgs("m")
    assert not caplog.messages


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--pp-size 2", "pp_size"),
        ("--tp 0", "tp_size"),
        ("--tp 3 --nnodes 2", "tp_size"),
        ("--tp 2 --nnodes 2", "dist_init_addr"),
        ("--node-rank 1", "node_rank"),
        ("--speculative-algorithm DFLASH", "speculative_algorithm"),
        ("--speculative-algorithm STANDALONE", "speculative_draft_model_path"),
        ("--quantization bitsandbytes", "quantization"),
    ],
)
def test_a_lacking_feature_is_refused_by_name(flags, name):
    with pytest.raises(ValueError, match=f"^{name}: "):
        parse(f"--model m {flags}")


@pytest.mark.parametrize(
    ("config", "meaning"),
    [
        (
            {"method": "qwen3_next_mtp", "num_speculative_tokens": 2},
            "NEXTN --speculative-num-steps 2",
        ),
        ({"num_speculative_tokens": 1}, "mtp --speculative-num-steps 1"),
        ({"method": "eagle3", "model": "h"}, "EAGLE3 --speculative-draft-model-path h"),
        ({"model": "a/EAGLE3-8B"}, "EAGLE --speculative-draft-model a/EAGLE3-8B"),
        ({"model": "d"}, "STANDALONE --speculative-draft-model-path d"),
        (
            {"method": "ngram", "num_speculative_tokens": 40, "prompt_lookup_max": 4},
            "NGRAM --speculative-num-draft-tokens 64",
        ),
    ],
)
def test_vllms_speculative_config_is_respelt(config, meaning, caplog):
    settings = ServerArgs("m", speculative_config=json.dumps(config))
    assert settings == dataclasses.replace(settings)
    assert settings == parse(f"--model m --speculative-algo {meaning}")
    assert len(caplog.messages) == ("prompt_lookup_max" in config)


@pytest.mark.parametrize(
    "config", [{"method": "medusa"}, {"method": "ngram"}, {"num_speculative_tokens": 0}, "[]"]
)
def test_one_that_cannot_be_followed_is_refused(config):
    with pytest.raises(ValueError, match=r"^speculative_config: "):
        ServerArgs("m", speculative_algorithm="NEXTN", speculative_config=config)


def test_keys_are_not_shown():
    settings = ServerArgs("m", api_key="SECRET", admin_api_key="SECRET2")
    assert "SECRET" not in repr(settings)
    assert b"SECRET" not in msgspec.msgpack.encode(settings.split()[1])
    assert settings.api_key == ("SECRET",)
    for key in " ", "SECRET\x07", "SECRET å":
        with pytest.raises(ValueError, match=r"^api_key: .* without spaces$"):
            ServerArgs("m", api_key=key)


def test_arguments_split_into_settings_that_cannot_change():
    arguments = ServerArgs("m", port=1)
    arguments.dtype = "half"
    server, model = arguments.split()
    assert (server, model) == (ServerSettings(port=1), ModelSettings("m", dtype="float16"))
    assert vars(server).keys() | vars(model).keys() == {*vars(arguments), "commits"}
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(model), type=ModelSettings) == model
    for settings in server, model:
        with pytest.raises(dataclasses.FrozenInstanceError):
            settings.log_level = "debug"
    with pytest.raises(ValueError, match=r"^port: "):
        ModelSettings("m", port=1)
