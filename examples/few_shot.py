"""Few-shot questions. The examples are computed once, and every question finds them cached."""

import sapwood as sgl

EXAMPLES = """\
Q: What is the capital of France?
A: Paris
Q: What is the capital of Germany?
A: Berlin
Q: What is the capital of Spain?
A: Madrid
"""


@sgl.function
def capital(s, country):
    s += EXAMPLES
    s += "Q: What is the capital of " + country + "?\n"
    s += "A:" + sgl.gen("answer", max_tokens=8, stop="\n")


def main():
    countries = ["Italy", "Japan", "Russia"]
    states = capital.run_batch([{"country": each} for each in countries], temperature=0)
    for country, state in zip(countries, states, strict=True):
        print(f"{country}:{state['answer']}")
    return states


if __name__ == "__main__":
    sgl.set_default_backend(sgl.Engine("HuggingFaceTB/SmolLM2-135M-Instruct"))
    main()
