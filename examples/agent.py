"""An agent that picks a tool, fills in its arguments, and answers from the result."""

import operator

import sapwood as sgl

TOOLS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
EXAMPLES = """\
Question: What is 12 plus 30?
Call: add(12, 30)
Result: 42
Answer: 12 plus 30 is 42.

Question: What is 7 times 8?
Call: multiply(7, 8)
Result: 56
Answer: 7 times 8 is 56.

Question: What is 90 minus 25?
Call: subtract(90, 25)
Result: 65
Answer: 90 minus 25 is 65.

"""
NUMBER = r"[0-9]{1,9}"


@sgl.function
def agent(s, question):
    s += EXAMPLES + "Question: " + question + "\n"
    s += "Call: " + sgl.select("tool", TOOLS)
    s += "(" + sgl.gen("arguments", regex=rf"{NUMBER}, {NUMBER}\)")
    arguments = map(int, s["arguments"].removesuffix(")").split(","))
    s["result"] = TOOLS[s["tool"]](*arguments)
    s += f"\nResult: {s['result']}\nAnswer:" + sgl.gen("answer", max_tokens=24, stop="\n")


def main():
    state = agent.run(question="What is 123 times 456?", temperature=0)
    print(f"{state['tool']}({state['arguments']} = {state['result']}")
    print(state["answer"].strip())
    return state


if __name__ == "__main__":
    sgl.set_default_backend(sgl.Engine("HuggingFaceTB/SmolLM2-135M-Instruct"))
    main()
