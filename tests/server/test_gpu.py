"""The main job: real weights answer chat over HTTP on a GPU, with every default."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import PreTrainedTokenizerFast

from tests.server.running import Server
from tests.worker.oracle import Oracle

QUESTIONS = [
    "What is the capital of France?",
    "Name three kinds of tree.",
    "Write a Python function that adds two numbers.",
    "Why is the sky blue? Answer in one sentence.",
]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_chat_agrees_with_transformers(smollm, dtype):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with (
        Server(smollm, "--device", "auto", "--dtype", dtype) as server,
        ThreadPoolExecutor() as pool,
    ):
        assert "CUDA graphs, overlap" in server.output
        options = {"model": "any", "temperature": 0, "max_tokens": 40, "logprobs": True}
        create = server.openai.chat.completions.create
        replies = list(pool.map(lambda chat: create(messages=chat, **options).choices[0], chats))

    tokenizer = PreTrainedTokenizerFast.from_pretrained(smollm)
    model = Oracle(smollm, getattr(torch, dtype), "cuda").model
    for chat, reply in zip(chats, replies, strict=True):
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        result = model.generate(
            **inputs.to("cuda"),
            max_new_tokens=40,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        expected_ids = result.sequences[0, -len(result.logits) :].tolist()
        expected = tokenizer.decode(expected_ids, skip_special_tokens=True)
        print(dtype, chat, f"ours   {reply.message.content!r}", f"theirs {expected!r}", sep="\n  ")
        if reply.message.content == expected:
            continue
        # Rounding may decide a near tie otherwise: a logit near 20 moves in steps of 1/8.
        assert dtype == "bfloat16"
        pairs = zip(reply.logprobs.content, expected_ids, result.logits, strict=False)
        entry, logits = next((e, x[0]) for e, id, x in pairs if e.token != tokenizer.decode([id]))
        near_best = (logits >= logits.max() - 0.25).nonzero()
        assert entry.token in map(tokenizer.decode, near_best.tolist())
