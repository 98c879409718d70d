"""Command lines of vLLM and llama.cpp work, or say what to write."""

import re

import pytest

from sapwood.cli.flags import settings_from_args
from sapwood.cli.main import main, parse
from sapwood.models.checkpoint import Checkpoint
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ServerArgs, options
from sapwood.protocol.settings.habits import HABITS


def settings_of(line):
    return settings_from_args(parse(["serve", *line.split()])[1])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("m --max-model-len 32K --max_num_seqs=8", "m --context-length 32768 --max-running 8"),
        ("m --max-model-len -1 --enable-prefix-caching --enable-auto-tool-choice", "m"),
        ("m -tp 2 --enforce-eager --seed=3", "m --tp 2 --disable-cuda-graph --random-seed 3"),
        ("m --tokenizer t --kv-cache-dtype fp8", "m --tokenizer-path t --kv-cache-dtype fp8_e4m3"),
        ("-m m -c 4096 -ngl -1 -fa on --jinja -a b", "m --context-length 4096 --served-model b"),
        ("-fa grove/m -c 0 -fa --port 1", "grove/m --port 1"),
    ],
)
def test_their_flags_are_taken(theirs, ours):
    assert settings_of(theirs) == settings_of(ours)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--gpu-memory-utilization 0.9", "--mem-fraction-static"),
        ("--temp 0.6", "--preferred-sampling-params"),
        ("--quantization int4", "--torchao-config int4wo-128"),
        ("-q Q8_0", "--torchao-config int8wo"),
    ],
)
def test_the_others_point_the_way(capsys, line, advice):
    with pytest.raises(SystemExit):
        raise SystemExit(main(["serve", "m", *line.split()]))
    assert advice in capsys.readouterr().err


def test_advice_names_flags_that_exist():
    ours = {flag for option in options() for flag in option.flags}
    named = {flag for habit in HABITS.values() for flag in re.findall(r"--[\w-]+", habit.advice)}
    assert named <= ours and not ours & HABITS.keys()


def test_a_commands_own_flag_keeps_its_meaning():
    assert parse(["chat", "m", "--temp", "0.5"])[1].temperature == 0.5


def test_a_keyword_or_a_model_points_the_way_too():
    with pytest.raises(ValueError, match="write context_length"):
        ServerArgs("m", max_model_len=9)
    for name in "qwen3:8b", "./tiny.gguf":
        with pytest.raises(StartupError, match=":Q4_K_M"):
            Checkpoint(name).configs()
    with pytest.raises(StartupError, match="is a URL: give a hub id"):
        Checkpoint("https://huggingface.co/grove/tiny").configs()
