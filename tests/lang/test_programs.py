"""The language's own rules, on a scripted backend."""

import asyncio
import base64
import io
import re
import subprocess
import sys
import threading
import time
import weakref

import pytest
from PIL import Image

import sapwood as sgl
from sapwood.lang.batch import STATES_AHEAD_PER_THREAD
from sapwood.lang.ir import SglConstantText, SglGen
from tests.lang.scripted import Scripted, picture, run, say
from tests.server.running import environment

LONG = "A constant that is well over the sixty-four characters which are worth caching. "


def failing(prompt):
    if "bad" in prompt:
        raise RuntimeError("the disk is on fire")
    return "ok"


@sgl.function
def ask(s, question, ending="?"):
    s += LONG + question + ending + sgl.gen("answer")
    return question


def test_a_dtype_and_a_regex_do_not_go_together():
    with pytest.raises(ValueError, match="regex: cannot be combined with dtype"):
        sgl.gen(dtype=int, regex="a+")


def test_importing_loads_nothing_heavy():
    script = """if True:
        import sys
        before = {*sys.modules}
        import sapwood as sgl
        ours = {name for name in sys.modules.keys() - before if name.startswith("sapwood")}
        assert ours == {"sapwood", "sapwood.global_config", "sapwood.version"}, ours
        for name in sgl.__all__:
            getattr(sgl, name)
        from sapwood.global_config import global_config
        from sapwood.lang.backend.runtime_endpoint import Runtime
        assert global_config is sgl.global_config and Runtime is sgl.Runtime
        assert sgl.utils.wait_for_server
        heavy = {"torch", "transformers", "openai", "anthropic", "litellm", "google.genai"}
        assert not heavy & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)


def test_appending_returns_at_once_and_reading_waits():
    release = threading.Event()
    Scripted(lambda prompt: release.wait(60) and prompt.upper())

    def body(s):
        s += "a" + sgl.gen("x") + "b"
        s += sgl.gen("x") + sgl.select("y", ["1", "2"])
        release.set()
        return s["x"]

    state = run(body)
    assert (state.ret_value, state.text(), state.error()) == ("AAB", "aAbAAB2", None)
    assert state.get_meta_info("x") == {"id": "scripted"}
    assert "y" in state and "z" not in state and state.get_meta_info("z") is None
    with pytest.raises(KeyError, match="z"):
        state["z"]


def test_without_a_thread_each_append_runs_in_the_caller():
    Scripted(lambda _: threading.current_thread().name)
    assert say(sgl.gen("x"), use_thread=False)["x"] == threading.current_thread().name


def test_gen_overrides_the_runs_defaults_and_loses_nothing():
    backend = Scripted()
    expr = sgl.gen(temperature=0, stop="x", regex="a+") + sgl.gen_int(min_tokens=1) + sgl.gen()
    say(expr, temperature=0.5, stop=["y"], max_new_tokens=7).sync()
    first, second, third = backend.params
    assert (first.temperature, first.stop, first.regex, first.max_new_tokens) == (
        0,
        ("x",),
        "a+",
        7,
    )
    assert (second.dtype, second.min_new_tokens, second.regex) == ("int", 1, None)
    assert third.changes() == {"temperature": 0.5, "stop": ("y",), "max_new_tokens": 7}
    assert third.logprob_start_len is third.top_logprobs_num is None


def test_a_required_parameter_may_share_a_defaults_name():
    Scripted()
    assert run(lambda s, n, stop=None: (n, stop), n=3, stop="x").ret_value == (3, None)


def test_several_samples_are_a_list():
    Scripted(lambda _: "a")
    state = say(sgl.gen("x", n=2))
    assert (state["x"], state.text(), [*state.text_iter("x")]) == (["a", "a"], "a", [["a", "a"]])


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda: sgl.gen(regex="([a-"), re.error),
        (lambda: sgl.gen(dtype=list), ValueError),
        (lambda: sgl.select("x", []), ValueError),
        (lambda: sgl.select("x", "yes"), ValueError),
        (lambda: sgl.separate_reasoning(sgl.gen("x"), "oak"), ValueError),
        (lambda: sgl.function(lambda state: None), TypeError),
        (lambda: say(None), ValueError),
        (lambda: say(5), TypeError),
        (lambda: say(sgl.user(sgl.assistant("a"))), ValueError),
        (lambda: say(sgl.user_end()), ValueError),
        (lambda: say(sgl.image(b"no image")), ValueError),
        (lambda: say(sgl.image("no/such/file.png")), FileNotFoundError),
        (lambda: say("a", backend="http://localhost"), TypeError),
        (lambda: run(lambda s: s.fork(0)), ValueError),
        (lambda: run(lambda s: s.fork(2).join("merge")), ValueError),
        (lambda: run(lambda s: s.fork(2).__iadd__(["a"])), ValueError),
        (lambda: ask.bind(oak=1), TypeError),
        (lambda: ask.run(stream=True), TypeError),
        (lambda: ask.run_batch([["a"], []]), TypeError),
        (lambda: ask.run_batch([["a", "b", "c"]]), TypeError),
        (lambda: ask.run_batch(["a"]), TypeError),
    ],
)
def test_mistakes_raise_where_they_are_made(mistake, error):
    Scripted()
    with pytest.raises(error):
        mistake()


def test_with_no_backend():
    assert (sgl.flush_cache(), sgl.get_server_info(), sgl.get_server_args()) == (False, None, None)
    with pytest.raises(ValueError, match="set_default_backend"):
        ask.run(question="a")


def test_roles_scopes_and_messages():
    Scripted(lambda _: " fine")

    def body(s):
        s.system("Be kind.")
        with s.user(), s.var_scope("asked"):
            s += "How"
            s += " are you?"
        s += sgl.assistant_begin() + sgl.gen("answer") + sgl.assistant_end()

    state = run(body)
    assert state.text() == "SYSTEM:Be kind.\nUSER:How are you?\nASSISTANT: fine\n"
    assert [each["content"] for each in state.messages()] == ["Be kind.", "How are you?", "fine"]
    assert (state["asked"], state["answer"]) == ("How are you?", " fine")


def test_images_are_sent_as_data(tmp_path):
    Scripted()
    (tmp_path / "red.jpg").write_bytes(picture("red", "JPEG"))
    sources = [tmp_path / "red.jpg", picture("blue"), Image.new("CMYK", (2, 2))]
    state = say(sgl.user(sum(map(sgl.image, sources), start=SglConstantText("a")) + "b"))
    assert state.text() == "USER:a<image><image><image>b\n"
    text, *images = state.messages()[0]["content"]
    assert text == {"type": "text", "text": "ab"}
    for part, kind in zip(images, ["jpeg", "png", "png"], strict=True):
        header, data = part["image_url"]["url"].split(",")
        assert header == f"data:image/{kind};base64"
        assert Image.open(io.BytesIO(base64.b64decode(data))).format == kind.upper()


def test_reasoning_is_moved_out_unless_streaming():
    backend = Scripted(lambda _: "<think>hmm</think>oak")
    expr = sgl.separate_reasoning("A: " + sgl.gen("x"), model_type="qwen3")
    state = say(expr)
    assert (state["x"], state["x_reasoning_content"], state.text()) == ("oak", "hmm", "A: oak")
    assert backend.params[0].skip_special_tokens is False
    assert say(expr, stream=True)["x"] == "<think>hmm</think>oak"


def test_forks_run_side_by_side_and_join():
    together = threading.Barrier(3)
    backend = Scripted(lambda prompt: str(together.wait(60) * 0) + prompt[-1])

    def body(s, mode):
        s += "root "
        s["old"] = "kept"
        forks = s.fork(number=3)
        forks += ["a", "b", "c"]
        forks += lambda i: str(i)
        forks += sgl.gen("new")
        forks[2] += "!"
        forks[0]["old"] = "changed"
        forks.join(mode)

    gathered = run(body, mode="gather_variable")
    assert (gathered["new"], gathered["old"]) == (["00", "01", "02"], "kept")
    assert (gathered.text(), backend.prefilled) == ("root ", ["root "])
    assert run(body, mode="concate_and_append").text() == "root a000b101c202!"


def test_a_copy_inherits_the_open_role_and_leaves_its_parent_alone():
    backend = Scripted(lambda _: "yes")

    def body(s):
        s += sgl.user(sgl.image(picture("red"))) + sgl.assistant_begin()
        with s.copy() as aside:
            aside += sgl.gen("x") + sgl.assistant_end()
        return aside.messages()

    state = run(body)
    assert (state["x"], backend.prefilled) == (["yes"], [])
    assert state.ret_value == [*state.messages(), {"role": "assistant", "content": "yes"}]


def test_a_finished_state_has_no_fork_still_running():
    Scripted(lambda _: time.sleep(0.05) or "late")
    before = threading.active_count()
    run(lambda s: s.fork(2)[1].fork(2).__iadd__(sgl.gen("x"))).sync()
    assert threading.active_count() <= before


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_shows_its_cause_and_drops_the_rest(stream):
    Scripted(failing)
    with pytest.warns(UserWarning, match="on fire"):
        state = say(
            sgl.gen("a") + sgl.gen("b") + "bad" + sgl.gen("b") + sgl.gen("c"), stream=stream
        )
        assert str(state.error()) == "the disk is on fire"
    assert (state["a"], state.text(), "".join(state.text_iter())) == ("ok", "okokbad", "okokbad")
    for read in lambda: state["b"], lambda: state["c"], lambda: [*state.text_iter("c")]:
        with pytest.raises(KeyError, match="RuntimeError: the disk is on fire") as raised:
            read()
        assert raised.value.__cause__ is state.error()
    assert "b" not in state and state.get_meta_info("b") is None


@pytest.mark.filterwarnings("error")
def test_a_failed_fork_shows_its_cause_through_a_join():
    Scripted(failing)

    def body(s, mode):
        forks = s.fork(2)
        forks += ["good" + sgl.gen("x"), "bad" + sgl.gen("x")]
        forks.join(mode)
        s += sgl.gen("after")

    gathered = run(body, mode="gather_variable")
    assert gathered["after"] == "ok"
    with pytest.raises(KeyError, match="on fire"):
        gathered["x"]
    with pytest.raises(KeyError, match="on fire"):
        run(body, mode="concate_and_append")["after"]


def test_an_exception_in_the_body_propagates_or_is_kept():
    Scripted()

    def body(s):
        s += sgl.gen("x")
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run(body)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        state = run(body, stream=True)
        list(state.text_iter())
    assert isinstance(state.error(), ZeroDivisionError)


def test_a_stream_gives_each_piece_as_it_comes():
    turn = threading.Semaphore(0)
    Scripted(lambda _: (piece for piece in "abc" if turn.acquire(timeout=60)))
    state = say("Q:" + sgl.gen("x") + ".", stream=True)
    pieces = state.text_iter("x")
    for expected in "abc":
        turn.release()
        assert next(pieces) == expected
    assert ([*pieces], "".join(state.text_iter())) == ([], "Q:abc.")
    with pytest.raises(KeyError):
        list(state.text_iter("never"))


def test_streams_never_lose_their_end():
    Scripted(lambda _: "abcdefgh")

    async def follow(state):
        return [each async for each in state.text_async_iter("y", return_meta_data=True)]

    for _ in range(100):
        state = say(sgl.gen("x") + sgl.gen("y"), stream=True)
        assert "".join(state.text_iter("x")) == "abcdefgh"
        pairs = asyncio.run(follow(state))
        assert "".join(text for text, _ in pairs) == "abcdefgh"
        assert pairs[-1][1] == {"completion_tokens": 8}
    assert [*say("Q:" + sgl.gen()).text_iter()] == ["Q:abcdefgh"]


def test_bind():
    Scripted()
    program = sgl.function(api_num_spec_tokens=9)(ask.func).bind(question="bound")
    assert program.num_api_spec_tokens == 9
    assert program.run(question="given").ret_value == "bound"
    assert program.run_batch([["!"]])[0].text().startswith(f"{LONG}bound!")


def test_a_batch_keeps_its_order_and_caches_its_prefix(capsys):
    backend = Scripted(lambda prompt: time.sleep(0.05 * ("a?" in prompt)) or "")
    states = ask.run_batch([{"question": "a"}, ["b"], ("c", "!")], progress_bar=True)
    assert [state.text() for state in states] == [f"{LONG}a?", f"{LONG}b?", f"{LONG}c!"]
    assert backend.prefilled == [LONG] and "3/3" in capsys.readouterr().err
    assert ask.run_batch([]) == []


def test_cache_takes_only_the_leading_constants():
    backend = Scripted()

    @sgl.function
    def program(s, topic, style):
        s += sgl.system(style) + sgl.user_begin()
        s += f"Tell me of {topic}"

    program.cache()
    program.bind(style="short").pin()
    program.bind(style=LONG).cache()
    program.unpin()
    assert backend.prefilled == [f"SYSTEM:{LONG}\nUSER:"]


def test_a_long_batch_keeps_threads_and_memory_bounded():
    alive, counts = weakref.WeakSet(), []
    before = threading.active_count()

    class Counting(Scripted):
        def generate(self, transcript, params):
            alive.add(transcript)
            counts.append((threading.active_count() - before, len(alive)))
            return super().generate(transcript, params)

    Counting()
    states = ask.run_batch([[str(i)] for i in range(2000)], num_threads=8, generator_style=True)
    assert [state.ret_value for state in states] == [str(i) for i in range(2000)]
    assert max(threads for threads, _ in counts) <= 2 * 8
    assert max(num_alive for _, num_alive in counts) <= 8 * (STATES_AHEAD_PER_THREAD + 2)
    assert threading.active_count() <= before


def test_a_batch_stops_at_an_exception_in_a_body():
    backend = Scripted()
    with pytest.raises(TypeError):
        ask.run_batch([[5]] + [["a"]] * 1000, num_threads=2)
    assert len(backend.prompts) <= 2 * STATES_AHEAD_PER_THREAD


def test_a_trace_needs_no_model():
    trace = ask.trace(ending="!")
    kinds = [type(node) for node in trace.flatten_nodes()]
    assert kinds == [SglConstantText, type(trace.ret_value), SglConstantText, SglGen]
    assert trace.last_node.name == "answer" and "'!'" in trace.last_node.print_graph_dfs()
    with pytest.raises(TypeError, match="no value"):
        sgl.function(lambda s: s["tool"] == "add").trace()


def test_a_compiled_program_replays_without_its_body(capsys):
    Scripted()
    calls = []

    @sgl.function
    def program(s, topic, limit=3):
        calls.append(topic)
        s += sgl.user("On " + topic) + sgl.assistant(sgl.gen("first", max_tokens=limit))
        forks = s.fork(2)
        forks += lambda i: "-" * i + sgl.gen("tip")
        inner = ask.run(question=s["first"] + topic)
        s["copied"] = inner["answer"]
        s += forks[1]["tip"] + inner["answer"]
        forks.join()
        return {"tips": s["tip"]}

    def outcome(state):
        return state.text(), state.messages(), state["copied"], state.ret_value

    expected = [outcome(program.run(topic=topic)) for topic in ("oaks", "elm")]
    compiled = program.compile()
    calls.clear()
    assert outcome(compiled.run(topic="oaks")) == expected[0]
    assert [*map(outcome, compiled.run_batch([{"topic": "oaks"}, ["elm"]]))] == expected
    assert not calls
    compiled.print_graph()
    assert "Fork(states=[1, 2])" in capsys.readouterr().out


def test_verbosity_prints_the_final_text(monkeypatch, capsys):
    Scripted(lambda _: "b")
    monkeypatch.setattr(sgl.global_config, "verbosity", 2)
    say("a" + sgl.gen())
    assert capsys.readouterr().out == "ab\n"
