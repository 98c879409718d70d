"""Tree of thought: at each depth, sample several next steps and keep the one the model trusts."""

import sapwood as sgl


def confidence(state):
    """The logprob of "Yes", when the model is asked about its latest step."""
    with state.copy() as critic:
        critic += "Is that a useful step?" + sgl.select("verdict", [" Yes", " No"])
    return critic.get_meta_info("verdict")["normalized_prompt_logprobs"][0]


@sgl.function
def plan(s, goal, width, depth):
    s += "How to " + goal + ", step by step.\n"
    best = s
    for step in range(1, depth + 1):
        best += f"Step {step}:"
        branches = best.fork(width)
        branches += sgl.gen("thought", min_tokens=3, max_tokens=16, stop="\n") + "\n"
        best = max(branches, key=confidence)
    return best.text()


def main():
    state = plan.run(goal="plant an oak tree", width=3, depth=2, temperature=0.7)
    print(state.ret_value)
    return state


if __name__ == "__main__":
    sgl.set_default_backend(sgl.Engine("HuggingFaceTB/SmolLM2-135M-Instruct"))
    main()
