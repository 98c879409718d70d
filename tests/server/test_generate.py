"""`sapwood generate` on tables, and on requests as spreadsheets write them."""

import csv
import json
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path

import pytest

from sapwood.cli.main import main
from sapwood.server.offline import answering, requests, rows
from sapwood.server.offline.task import RowTask
from tests.server.running import SMALL, environment, wait_until

SHORT = ("--max-tokens", "3")
SCHEMA = {
    "type": "object",
    "properties": {"id": {"const": "=1+1"}, "stars": {"const": -2}},
    "required": ["id", "stars"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def load_once():
    with ExitStack() as stack:
        catalogs = []

        def load(settings):
            if not catalogs:
                catalogs.append(stack.enter_context(answering.loaded(settings)))
            return catalogs[0]

        yield load


class Command:
    """Runs it on one engine, and notes the token ids of each prompt that reaches that."""

    def __init__(self, model, load_once, monkeypatch):
        self._model, self._load_once, self._patch = model, load_once, monkeypatch
        self.has_template = True
        for module in requests, rows:
            monkeypatch.setattr(module, "loaded", self._loaded)

    def __call__(self, source, content, target, *flags):
        self.prompts = []
        Path(source).write_text(content)
        return main(["generate", str(self._model), "-i", source, "-o", target, *SMALL, *flags])

    @property
    def texts(self):
        return [b"".join(map(self.core.tokenizer.token_bytes, x)).decode() for x in self.prompts]

    def _loaded(self, settings):
        (self.core,) = (catalog := self._load_once(settings)).cores

        def submit(job, **options):
            self.prompts += [prompt.token_ids.tolist() for prompt in job.prompts]
            return type(self.core).submit(self.core, job, **options)

        self._patch.setattr(self.core, "submit", submit)
        if not self.has_template:
            self._patch.setattr(self.core, "chat_template", None)
        return nullcontext(catalog)


@pytest.fixture
def generate(model, load_once, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return Command(model, load_once, monkeypatch)


def table(path="out.csv"):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def objects(path="out.jsonl"):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def test_only_what_is_new_is_computed(generate):
    def answers(lines, *flags):
        assert generate("in.csv", "\n".join(["id,prompt", *lines]), "out.csv", *SHORT, *flags) == 0
        assert [f"{x['id']},{x['prompt']}" for x in table()] == lines
        return {row["id"]: row["answer"] for row in table()}

    first = answers(["01,Oak", "02,Ash", "03,Ash", "04,Elm", "05,Yew"])
    assert len(generate.prompts) == len({*first.values()}) == 5
    edited = ["06,Fir", "4,Elm", "02,Ash", "03,Ash", "01,Oaks"]
    second = answers(edited)
    assert len(generate.prompts) == 2
    assert [second[x] for x in ("4", "02", "03")] == [first[x] for x in ("04", "02", "03")]
    for flags in (
        ["--max-tokens", "2"],
        ["--temperature", "0.5"],
        ["--system", "Be brief."],
        ["--template", "Say {prompt}"],
        ["--schema", json.dumps({"const": 1})],
        ["--kv-cache-dtype", "fp8_e5m2"],
        ["--served-model-name", "other"],
    ):
        answers(edited, *flags)
        assert len(generate.prompts) == 5, flags
    assert answers(edited) == second and not generate.prompts


def test_each_row_says_how_it_ended(generate, capsys):
    content = f"id,prompt,Max Tokens\n1,Oak,2.0\n2, \n3,{'a ' * 20_000}\n"
    for num_computed in 1, 0:
        assert generate("in.csv", content, "out.csv") == 1
        cut, skipped, failed = (row["answer_status"] for row in table())
        assert (cut, skipped) == ("cut off", "skipped: the prompt is empty")
        assert failed.startswith("failed: prompt: ") and len(generate.prompts) == num_computed
        said = capsys.readouterr().err
        assert "line 4: prompt: " in said and "1 of 3 rows answered" in said and "Cut off" in said


def test_a_schemas_fields_become_columns_and_take_no_ones_place(generate):
    Path("schema.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    content, flags = "ID,prompt,Answer\n007,Oak,mine\n", ["--schema", "schema.json"]
    assert generate("in.csv", content, "out.csv", *flags) == 0
    (row,) = table()
    assert json.loads(row.pop("answer_2")) == {"id": "=1+1", "stars": -2}
    own = {"ID": "007", "prompt": "Oak", "Answer": "mine"}
    assert row == own | {"id_2": "'=1+1", "stars": "-2", "answer_2_status": "ok"}
    assert generate("in.csv", content, "out.jsonl", *flags, "--answer-column", "all") == 0
    assert objects()[0].items() >= {"id_2": "=1+1", "stars": -2, "all_status": "ok"}.items()
    assert generate("in.csv", content, "out.csv", *flags, *SHORT) == 1
    assert (table()[0]["stars"], table()[0]["answer_2_status"]) == ("", "cut off")


@pytest.mark.parametrize("has_template", [True, False])
def test_cells_stay_text(generate, has_template):
    generate.has_template = has_template
    cell = "{id} {{ 7*7 }} \\{ \\1 <|endoftext|>"
    flags = ["--template", "{ID}: {text}", "--system", "Be brief.", *SHORT]
    assert generate("in.csv", f"id,text\n007,{cell}\n", "out.csv", *flags) == 0
    (text,) = generate.texts
    assert f"007: {cell}" in text and "Be brief." in text and 0 not in generate.prompts[0]
    assert text.endswith(cell) != has_template


def test_a_templates_other_braces_are_text():
    task = RowTask(template='{a} {{ b c }} \\{d} {} {"e": {"f": "{a}"}} {it\'s}')
    assert task.columns == ["a", "b c", "a", "it's"]
    assert task.prompt([*"1234"]) == '1 2 {d} {} {"e": {"f": "3"}} 4'


@pytest.mark.parametrize(
    ("content", "own"),
    [
        ('{"id": 7, "prompt": "Oak"}', {"id": 7}),
        ('[{"id": 7, "prompt": "Oak"}]', {"id": 7}),
        ('["Oak"]', {}),
        ("Oak\n", {}),
    ],
)
def test_prompts_come_back_as_rows(generate, content, own):
    assert generate("in.jsonl", content, "out.jsonl", *SHORT) == 0
    (row,) = objects()
    assert row.pop("answer") and row == own | {"prompt": "Oak", "answer_status": "cut off"}


@pytest.mark.parametrize("dump", [json.dumps, lambda lines: "\n".join(map(json.dumps, lines))])
def test_requests_as_spreadsheets_write_them(generate, dump):
    lines = [
        {"id": 7, "prompt": "Oak", "max_tokens": 3.0, "ignore_eos": "TRUE", "stop": "3"},
        {"custom_id": 8, "prompt": "Ash", "max_tokens": "3", "temperature": "0.5", "top_p": ""},
        {"text": "Elm", "sampling_params": {"max_new_tokens": "3.0"}},
    ]
    assert generate("in.json", dump(lines), "out.jsonl") == 0
    assert [(x["custom_id"], x["input"]) for x in objects()] == [
        *zip(["7", "8", None], lines, strict=True)
    ]
    bodies = [each["response"]["body"] for each in objects()]
    assert [(x.get("usage") or x["meta_info"])["completion_tokens"] for x in bodies] == [3] * 3

    lines[1]["prompt"] = "Yew"
    assert generate("in.json", dump(lines[::-1]), "out.jsonl") == 0
    assert len(generate.prompts) == 1 and objects("out.jsonl.earlier")[0]["custom_id"] == "8"


def test_flags_fill_in_what_a_request_leaves_out(generate, capsys):
    chat = {"messages": [{"role": "user", "content": "Oak"}]}
    content = "\n".join(map(json.dumps, [chat, chat | {"max_tokens": 1}, {"input": "Ash"}]))
    flags = ["--system", "Be brief.", "--temperature", "0"]
    assert generate("in.jsonl", content, "out.jsonl", *flags, *SHORT) == 0
    usages = [each["response"]["body"]["usage"] for each in objects()]
    assert [x.get("completion_tokens") or x["output_tokens"] for x in usages] == [3, 1, 3]
    assert ["Be brief." in text for text in generate.texts] == [True] * 3
    assert generate("in.jsonl", content, "out.jsonl", *flags, "--max-tokens", "4") == 1
    assert "--max-tokens: 3 then, 4 now" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["out.jsonl", "out.csv"])
def test_the_first_releases_output_resumes(generate, target):
    line_id = "batch_req_2e9bd76cda36d31b3a1c5d42f36b21c5"
    record = f'{{"id":"{line_id}","custom_id":null,"response":{{}},"error":null}}\n'
    Path(target).write_text(record)
    content = '{"id": 7, "prompt": "Oak"}\n{"id": 8, "prompt": "Ash"}\n'
    assert generate("in.txt", content, target, "--served-model-name", "oak") == 0
    assert Path(target).read_text().startswith(record) and len(generate.prompts) == 1


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("id,text\n1,Oak", [], "no column is called 'prompt'"),
        ("id,text\n1,Oak", ["--template", "{text} {txet}"], "no column is called 'txet'"),
        ("id,text\n1,Oak", ["--template", "text"], "--template: names no column"),
        ("id,prompt\n1,", [], "no row has a prompt"),
        ("prompt,max_tokens\nOak,few", [], "line 2: max_tokens must be a whole number"),
        ('{"question": "Oak"}', ["-o", "out.jsonl"], "no line is a request"),
        ('{"id": 1, "text": "Oak"}', [], "no column is called 'prompt'"),
        ("prompt\nOak", ["--max-tokens", "0"], "--max-tokens: must be"),
        ("prompt\nOak", ["--temperature", "-1"], "--temperature: must be"),
        ("prompt\nOak", ["--schema", '{"type": "text"}'], "--schema: at $.type"),
        ("prompt\nOak", ["--schema", "absent.json"], "--schema: absent.json: No such file"),
        ("prompt\nOak", ["-o", "out.xlsx"], "cannot be a workbook"),
        ("prompt\nOak", ["-o", "absent/out.csv"], "No such file"),
        ("prompt\nOak", ["-o", "thesis.txt"], "not a table that this command wrote"),
    ],
)
def test_faults_are_found_before_the_model(tmp_path, monkeypatch, capsys, content, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(content)
    Path("thesis.txt").write_text("Mine")
    assert main(["generate", "no/model", "-i", "in.csv", "-o", "out.csv", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.long
def test_a_killed_run_resumes(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = [f"{place:04}" for place in range(300)]
    Path("in.csv").write_text("id,prompt\n" + "".join(f"{x},Tree {x}\n" for x in ids))
    command = [sys.executable, "-m", "sapwood", "generate", str(model), *SMALL, *SHORT]
    command += ["-i", "in.csv", "-o", "out.csv"]
    log = Path("out.csv.answers-wal")
    with subprocess.Popen([*command, "--max-running-requests", "1"], env=environment()) as process:
        try:
            wait_until(lambda: log.exists() and log.stat().st_size > 100_000, 180)
        finally:
            process.kill()
    assert not Path("out.csv").exists()
    run = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    assert "by an earlier run" in run.stderr and [row["id"] for row in table()] == ids
    with closing(sqlite3.connect("out.csv.answers")) as connection:
        assert connection.execute("SELECT count(*) FROM answers").fetchone() == (len(ids),)
