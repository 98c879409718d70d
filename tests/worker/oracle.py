"""transformers as the judge of an engine's replies."""

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

PASSAGE = (
    "The sapwood of a tree is the younger, outer wood. In the growing tree it is living wood, and "
    "its main task is to carry water from the roots to the leaves. It also stores the reserves "
    "that the leaves prepare, and gives them back as the seasons turn. "
)
QUESTIONS = ["What does sapwood carry?", "Which wood is older?", "List 3 trees:\n1.", "It"]


def real_prompts(name, repeats=2):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    texts = [PASSAGE * repeats + question for question in QUESTIONS]
    return [tokenizer.encode(text) for text in [*texts, "The capital of France is", "def"]]


class Oracle:
    def __init__(self, name, dtype=torch.float32, device="cpu"):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)

    @torch.inference_mode()
    def logits(self, token_ids):
        return (
            self.model(torch.tensor([token_ids], device=self.model.device)).logits[0].float().cpu()
        )

    def next_logprobs(self, token_ids):
        """[len - 1, vocab]: row i is the distribution of token i + 1."""
        return self.logits(token_ids)[:-1].log_softmax(-1)

    def check_greedy(self, prompt, reply):
        """Each token is the oracle's best after those before it, so `generate` gives the same."""
        output, meta = reply["output_ids"], reply["meta_info"]
        logprobs = self.next_logprobs(prompt + output)
        assert output == logprobs[len(prompt) - 1 :].argmax(-1).tolist()
        entries = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
        assert [entry[1] for entry in entries] == (prompt + output)[-len(entries) :]
        expected = logprobs[-len(entries) :].gather(1, torch.tensor([[e[1]] for e in entries]))
        got = torch.tensor([[entry[0]] for entry in entries])
        torch.testing.assert_close(got, expected, atol=5e-4, rtol=0)
