"""Real ranks, over gloo."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sapwood.protocol.errors import StartupError, WorkerError
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import stored
from tests.models.variants import VARIANTS
from tests.ranks.asking import (
    GREEDY,
    LONG,
    PROMPT,
    PROMPTS,
    ask,
    assert_as_transformers,
    assert_same,
    children_of,
    start,
)
from tests.server.running import Server, environment, status_of, wait_until
from tests.server.running import children_of as processes_of

IDS_ONLY = {"skip_tokenizer_init": True}


def listening_addresses(pids):
    links = {str(path.readlink()) for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()}
    tables = (Path(f"/proc/net/{name}") for name in ("tcp", "tcp6"))
    rows = [line.split() for x in tables if x.exists() for line in x.read_text().splitlines()]
    return {row[1][:-5] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links}


def test_two_ranks_answer_listen_on_loopback_and_fall_together(llama):
    with start(llama, tp_size=2, **IDS_ONLY) as engine:
        assert_as_transformers(ask(engine), llama)

        pids = [child.process.pid for child in children_of(engine)]
        assert listening_addresses(pids) == {"0100007F"}

        stream = engine.generate(None, LONG, [5], stream=True)
        next(stream)
        os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(WorkerError, match="rank 1 was killed"):
            list(stream)
        assert not any(map(status_of, pids))


@pytest.mark.parametrize(
    "name",
    ["qwen2_moe", *(pytest.param(x, marks=pytest.mark.long) for x in ("qwen2", "deepseek_v3"))],
)
def test_two_and_four_ranks_give_the_ids_of_one(tmp_path, name):
    """Four are more than the KV heads of the first two."""
    folder, replies = VARIANTS[name](tmp_path)[0], {}
    for size in (1, 2, 4):
        with start(folder, tp_size=size, **IDS_ONLY) as engine:
            replies[size] = ask(engine)
            children = children_of(engine)
        assert [child.process.returncode for child in children] == [0] * size
        assert_same(replies[size], replies[1])


@pytest.mark.long
def test_real_weights_with_a_grammar_and_drafts(smollm):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    prompts = ["The capital of France, as JSON:", "one two three one two three one two"]
    params = [GREEDY | {"json_schema": json.dumps(schema), "ignore_eos": False}, GREEDY]
    draft = {"speculative_algorithm": "standalone", "speculative_draft_model_path": smollm}
    ids = []
    for settings in ({"speculative_algorithm": "none"}, {"tp_size": 3}, {"tp_size": 3, **draft}):
        with start(smollm, max_total_tokens=1024, **settings) as engine:
            replies = engine.generate(prompts, params)
        assert replies[0]["text"].lstrip("{ \n").startswith('"city"')
        ids.append([reply["output_ids"] for reply in replies])
    assert ids[0] == ids[1] == ids[2]


@pytest.mark.parametrize("family", [pytest.param("Qwen25VL", marks=pytest.mark.long), "Qwen3VL"])
def test_images_on_three_axes(family, tmp_path):
    from tests.vision import oracles
    from tests.vision.pictures import noise

    oracle, image = getattr(oracles, family)(tmp_path), noise(70, 50)
    with start(oracle.folder, tp_size=2, chunked_prefill_size=8) as engine:
        output = engine.generate("a<image>b", GREEDY, image_data=image)["output_ids"]
    assert output == oracle.logprobs("a<image>b", [image], output).argmax(1).tolist()


def test_an_adapter_on_a_quantised_base_before_and_after_an_update(tmp_path):
    """Groups of 32 survive the cut, so the ranks round just as one does."""
    from tests.adapters.making import PROJECTIONS, make_adapter

    base = tiny_checkpoint(tmp_path / "base", intermediate_size=128)
    targets = [*PROJECTIONS, "lm_head", "embed_tokens"]
    adapter = make_adapter(tmp_path / "oak", base, target_modules=targets)
    settings = {"torchao_config": "int4wo-32", "lora_paths": [f"oak={adapter}"], **IDS_ONLY}
    name, replies, read = "model.layers.0.mlp.down_proj.weight", {}, {}
    for size in (1, 2):
        with start(base, tp_size=size, attention_backend="torch_native", **settings) as engine:
            replies[size] = ask(engine, lora_path=["oak", None, "oak", None])
            assert engine.update_weights_from_tensor([(name, -stored(base)[name])])[0]
            replies[size] += ask(engine, lora_path="oak")
            read[size] = engine.get_weights_by_name(name, 2)
    assert_same(replies[2], replies[1])
    assert read[2] == read[1]
    assert len({tuple(replies[2][index]["output_ids"]) for index in (0, 1, 5, 6)}) == 4


@pytest.mark.long
def test_embeddings(smollm):
    results, texts = [], ["Oaks grow slowly. " * 20, "Elm"]
    for size in (1, 3):
        with start(smollm, tp_size=size, is_embedding=True) as engine:
            results.append(torch.tensor([each["embedding"] for each in engine.encode(texts)]))
    torch.testing.assert_close(*results)


@pytest.mark.long
def test_a_deterministic_sum_does_not_depend_on_company(llama):
    settings = {"enable_deterministic_inference": True, "disable_radix_cache": True}
    with start(llama, tp_size=4, **settings, **IDS_ONLY) as engine:
        alone = engine.generate(None, GREEDY, PROMPTS[-2], return_logprob=True)
        together = engine.generate(None, GREEDY, PROMPTS, return_logprob=True)
    assert_same([together[-2]], [alone], tolerance=0)


@pytest.mark.long
def test_a_refusal_reaches_the_caller(llama, tmp_path):
    with pytest.raises(StartupError, match=r"--tp-size 3 .* are 1, 2, 4$"):
        start(llama, tp_size=3, **IDS_ONLY)
    with pytest.raises(StartupError, match="only --tp-size 1"):
        start(llama, tp_size=2, model_impl="transformers", **IDS_ONLY)


def test_a_server_replaces_its_group_and_leaves_no_orphan(llama):
    def ranks():
        commands = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in processes_of(server)}
        return sorted(pid for pid, command in commands.items() if "sapwood.worker" in command)

    def answer():
        response = server.http.post("/generate", json=body)
        return response.status_code == 200 and response.json()["output_ids"]

    body = {"input_ids": PROMPT, "sampling_params": GREEDY}
    with Server(llama, "--tp-size", 2, "--skip-tokenizer-init") as server:
        expected = answer()
        for victim in (0, 1):
            before = ranks()
            os.kill(before[victim], signal.SIGKILL)
            wait_until(lambda before=before: not any(map(status_of, before)))
            assert wait_until(answer, 180) == expected
        last = ranks()
        assert len(last) == 2
        server.process.kill()
        wait_until(lambda: not any(map(status_of, last)))


def test_a_group_of_one(llama):
    command = [sys.executable, "-m", "tests.ranks.group_of_one", llama, "cpu"]
    subprocess.run(command, env=environment(), cwd=Path(__file__).parents[2], check=True)
