"""A judge that weighs an essay in several ways at once, in forks that share the essay."""

import sapwood as sgl

ASPECTS = ["clarity", "accuracy", "style"]
ESSAY = (
    "Sapwood is the young outer wood of a tree. It carries water from the roots to the leaves. "
    "As it ages it turns into heartwood, which is darker and holds the tree up."
)


@sgl.function
def judge(s, essay):
    s += sgl.system("You review essays.")
    s += sgl.user("Here is an essay.\n" + essay)
    forks = s.fork(len(ASPECTS))
    forks += lambda i: sgl.user(f"Judge its {ASPECTS[i]} in one sentence.")
    forks += sgl.assistant(sgl.gen("remark", max_tokens=20, stop="\n"))
    forks.join()

    s += sgl.user("Other readers said:\n" + "\n".join(s["remark"]) + "\nIs it good or poor?")
    s += sgl.assistant("The essay is" + sgl.select("grade", [" good", " poor"]) + ".")


def main():
    state = judge.run(essay=ESSAY, temperature=0)
    for aspect, remark in zip(ASPECTS, state["remark"], strict=True):
        print(f"{aspect}: {remark}")
    print(f"grade:{state['grade']}")
    return state


if __name__ == "__main__":
    sgl.set_default_backend(sgl.Engine("HuggingFaceTB/SmolLM2-135M-Instruct"))
    main()
