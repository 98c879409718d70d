"""A conversation of two turns, printed as it is written."""

import sapwood as sgl


@sgl.function
def chat(s, questions):
    s += sgl.system("You answer in one short sentence.")
    for turn, question in enumerate(questions):
        s += sgl.user(question)
        s += sgl.assistant(sgl.gen(f"answer_{turn}", max_tokens=24))


def main():
    questions = ["What is the capital of France?", "Which river runs through that city?"]
    state = chat.run(questions=questions, temperature=0, stream=True)
    for piece in state.text_iter():
        print(piece, end="", flush=True)
    return state


if __name__ == "__main__":
    sgl.set_default_backend(sgl.Engine("HuggingFaceTB/SmolLM2-135M-Instruct"))
    main()
