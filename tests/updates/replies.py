import torch

from tests.models.driving import their_logits

PROMPT = list(range(3, 83))  # over a page, so that stale KV would be found
GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


def assert_made_by(folder, reply, prompt=PROMPT):
    output = reply["output_ids"]
    theirs = their_logits(folder, prompt + output[:-1])[-len(output) :].log_softmax(1)
    ours = torch.tensor([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]])
    torch.testing.assert_close(ours, theirs[range(len(output)), output], atol=1e-3, rtol=0)
