"""What grammars save and cost.

    python benchmarks/structured.py jumps HuggingFaceTB/SmolLM2-360M-Instruct
    python benchmarks/structured.py masks benchmarks/shapes/llama-3.1-8b --load-format dummy \\
        --tokenizer-path HuggingFaceTB/SmolLM2-135M-Instruct

`jumps` extracts JSON one request at a time, with jump-forward and without. `masks` times the steps
of a full batch with a schema and without. Jumps make its steps fewer and wider: to compare like
with like, add `--disable-regex-jump-forward`.
"""

import argparse
import dataclasses
import json
import random
import statistics
import time

import sapwood
from sapwood.engine.api.chat import chat_prompt
from sapwood.text.messages import checked_turns

PEOPLE = [
    "Mara Lindqvist, 34, is a forester who lives in Uppsala, Sweden. She is married.",
    "Kenji Watanabe is a 58-year-old carpenter from Kyoto, Japan, and has never married.",
    "At 27, Amara Okafor works as a botanist in Lagos, Nigeria. She is single.",
    "Luis Ferreira (45) and his wife live in Porto, Portugal, where he is a cooper.",
]


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


_WORDS = {"type": "string", "maxLength": 40}
SCHEMA = json.dumps(
    _object(
        first_name=_WORDS,
        last_name=_WORDS,
        age_in_years={"type": "integer", "minimum": 0, "maximum": 120},
        occupation=_WORDS,
        home_address=_object(city=_WORDS, country=_WORDS),
        is_married={"type": "boolean"},
    )
)


def jumps(settings, num_rounds):
    def engine(**changes):
        return sapwood.Engine(server_args=dataclasses.replace(settings, **changes))

    with engine() as jumping, engine(disable_regex_jump_forward=True) as plain:
        times_s, num_steps, outputs = {jumping: [], plain: []}, {}, {}
        asked = [[{"role": "user", "content": f"Extract as JSON: {each}"}] for each in PEOPLE]
        prompts = [chat_prompt(plain._core, checked_turns(each)).token_ids for each in asked]
        params = {"json_schema": SCHEMA, "temperature": 0, "max_new_tokens": 256}
        for each in [jumping, plain] * (num_rounds + 1):
            each.flush_cache()
            steps_before, start_s = _num_steps(each), time.perf_counter()
            outputs[each] = [each.generate(None, params, prompt) for prompt in prompts]
            times_s[each].append(time.perf_counter() - start_s)
            num_steps[each] = _num_steps(each) - steps_before
    texts = [[reply["text"] for reply in outputs[each]] for each in (jumping, plain)]
    print(texts[0][0], f"The texts {'agree' if texts[0] == texts[1] else 'differ'}.", sep="\n")
    print(f"Forced: {1 - num_steps[jumping] / num_steps[plain]:.0%} of {num_steps[plain]} tokens")
    with_s, without_s = (statistics.median(times_s[each][1:]) for each in (jumping, plain))
    print(f"{with_s:.2f} s with jumps, {without_s:.2f} s without: {without_s / with_s:.2f}x")


def masks(settings, num_rounds, num_requests=256, num_tokens=256):
    """A list that never ends keeps the batch full. Prompts are read before the clock starts."""
    endless = json.dumps({"type": "array", "items": json.loads(SCHEMA), "minItems": 100})
    rng = random.Random(0)
    prompts = [rng.choices(range(1000, 40_000), k=256) for _ in range(num_requests)]
    free = {"max_new_tokens": num_tokens, "temperature": 1, "ignore_eos": True}
    held = free | {"json_schema": endless, "ignore_eos": False}
    with sapwood.Engine(server_args=settings) as engine:
        for name, params in ("no schema", free), ("schema", held):
            engine.generate(None, params | {"max_new_tokens": 16}, prompts, progress_bar=False)
            rounds = []
            for _ in range(num_rounds):
                steps_before, start_s = _num_steps(engine), time.perf_counter()
                engine.generate(None, params, prompts, progress_bar=False)
                rounds.append((time.perf_counter() - start_s, _num_steps(engine) - steps_before))
            elapsed_s, num_steps = statistics.median_low(rounds)
            step_ms = 1e3 * elapsed_s / num_steps
            print(f"{name}: {elapsed_s:.3f} s, {num_steps} steps, {step_ms:.2f} ms a step")


def _num_steps(engine):
    return engine.get_server_info()["internal_states"][0]["num_steps"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("benchmark", choices=["jumps", "masks"])
    parser.add_argument("model_folder")
    parser.add_argument("--rounds", type=int, default=3)
    sapwood.ServerArgs.add_cli_args(parser)
    parser.set_defaults(speculative_algorithm="none")
    args = parser.parse_args()
    args.model_path = args.model_folder
    run = {"jumps": jumps, "masks": masks}[args.benchmark]
    run(sapwood.ServerArgs.from_cli_args(args), args.rounds)
