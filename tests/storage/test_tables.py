"""Tables as people save and type them."""

import csv
import io
import json
import random
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sapwood.protocol.errors import StartupError
from sapwood.storage.answers import RowAnswer, table_output
from sapwood.storage.tables import formats
from sapwood.storage.tables.table import cell_at, folded, text_of

CLEAN = 'id,prompt,note\n007,"Oak, ash\nand 森",old\n008,Elm,\n'
TABBED = 'id\tprompt\tnote\n007\t"Oak, ash\nand 森"\told\n008\tElm\t\n'
SEMICOLONS = TABBED.replace("\t", ";")
ROWS = [["007", "Oak, ash\nand 森", "old"], ["008", "Elm", ""]]
OBJECTS = [dict(zip(["id", "prompt", "note"], row, strict=True)) for row in ROWS]
COLUMNS = {name: dict(enumerate(row[name] for row in OBJECTS)) for name in OBJECTS[0]}


def read(content, name="in.csv", wanted=("prompt",)):
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    kind = formats.format_of(Path(name), file, wanted)
    table = formats.read(file, kind, wanted)
    for each in wanted:
        table.place_of(each)
    return table, kind


def texts(table):
    return [[text_of(cell_at(row, x)) for x in range(len(table.names))] for row in table.rows]


def rewritten(content, name, target, added=None):
    table, kind = read(content, name)
    file = io.BytesIO()
    formats.writer_for(Path(target), Path(name), kind, table)(added or {}, file)
    return file.getvalue()


def parquet_of(table):
    pq.write_table(table, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", CLEAN),
        ("IN.CSV", CLEAN.encode("utf-8-sig")),
        ("in.csv", SEMICOLONS),
        ("in.csv", TABBED.replace("\t", "|")),
        ("in.csv", "sep=;\r\n" + SEMICOLONS),
        ("in.csv", '"sep=^"\n' + TABBED.replace("\t", "^")),
        ("in.tsv", TABBED),
        ("in.txt", TABBED.encode("utf-16")),
        ("in.txt", ("Trees\t\t\n\t\t\n" + TABBED).encode("utf-16")),
        ("in.txt", "Trees\n" + TABBED),
        ("stdin", CLEAN),
        ("in.csv", CLEAN.replace("id,prompt", " ID ,\u00a0Prompt ")),
        ("in.csv", 'id, prompt, note\n007, "Oak, ash\nand 森", old\n008, Elm\n'),
        ("in.csv", "\n,,\n" + CLEAN.replace("old\n", "old\n\n , ,\n") + ",,,,\n\n"),
        ("in.csv", "Trees, by age, in May\nExported,2026\n\n" + CLEAN),
        ("in.csv", "Prompt,,\n" + CLEAN),
        ("in.csv", "Trees, by age, in May\n" + SEMICOLONS),
        ("in.csv", CLEAN.replace("Elm,\n", "Elm").replace("old", "old,,")),
        ("in.csv", CLEAN.replace("note\n", "note\r").replace("old\n", "old\r")),
        ("in.jsonl", "\r\n\r\n".join(map(json.dumps, OBJECTS)).encode("utf-16")),
        ("in.json", json.dumps(OBJECTS, indent=2)),
        ("in.jsonl", json.dumps(OBJECTS)),
        ("in.json", json.dumps(COLUMNS)),
        ("stdin", json.dumps(COLUMNS, indent=2)),
        ("in.pq", parquet_of(pa.Table.from_pylist(OBJECTS))),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_saved_file_reads_as_a_clean_one(name, content):
    table, _ = read(content, name)
    assert ([*map(folded, table.names)], texts(table)) == (["id", "prompt", "note"], ROWS)


@pytest.mark.parametrize(
    ("name", "header"), [("in.txt", ""), ("in.jsonl", ""), ("in.csv", "Prompt\n")]
)
def test_a_lone_column_keeps_its_commas_and_quotes(name, header):
    prompts = ['[INST] A "prompt", ash; elm', '"Yew," she said', "  {x}"]
    assert texts(read(header + "\r\n\r\n".join(prompts), name)[0]) == [[x] for x in prompts]


@pytest.mark.parametrize("cells", [['"Yew," she said'], ['"Tall oak', "Ash", 'of 55"']])
def test_quotes_in_tsv_may_be_plain_characters(cells):
    content = "id\tprompt" + "".join(f"\r\n1\t{cell}" for cell in cells)
    assert texts(read(content, "in.tsv")[0]) == [["1", cell] for cell in cells]


def test_the_labels_of_rows_that_pandas_saved_are_kept():
    table, _ = read('{"prompt": {"7": "Oak", "9": "Ash"}}', "in.json")
    assert (table.names, texts(table)) == (["index", "prompt"], [["7", "Oak"], ["9", "Ash"]])
    assert read('{"body": {"prompt": "Oak"}}', "in.json", ["body"])[1] == "lines"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "Title\nid,text\n1,Oak\n", "no column is called 'prompt'.* 'id', 'text'"),
        ("in.csv", "Trees, May;\nid;text\n1;Oak\n", "The columns are 'id', 'text'"),
        ("in.json", '[[1, "Oak"], [2, "Ash"]]', "row 1: must be a JSON object"),
        ("in.csv", "prompt,id,prompt\na,1,b\n", "columns 1 and 3 are each called"),
        ("in.csv", "Prompt,PROMPT\na,b\n", "columns 1 and 2 are each called"),
        ("in.csv", "id,kind\n1,reply\n2,prompt\n3,reply\n", "line 3, below a row that is as wide"),
        ("in.csv", CLEAN + "009,Oak, ash, elm\n", "line 5 has 4 cells, but the header has 3"),
        ("in.csv", CLEAN + '009,"Oak\n010,Ash\n', "line 5: a cell opens with a double quote"),
        ("in.csv", "prompt\ncafé\n".encode("cp1252"), "line 2 is not valid text.*UTF-8"),
        ("in.csv", "\n,,\n", "no rows"),
        ("in.csv", "prompt" + ",x" * 16_384, "16,384 columns"),
        ("in.xlsx", b"PK\3\4", "workbook"),
        ("in.parquet", b"PAR1 and no more", "cannot be read as Parquet"),
        ("in.jsonl", '{"prompt": "a"}\n{"prompt": \n', "line 2: not valid JSON"),
        ("in.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: .* 'prompt' twice"),
        ("in.jsonl", '{"prompt": "\\ud83c"}', "line 1: .* half of a character"),
        ("in.json", '[{"prompt": "a"}, 3]', "row 2: must be a JSON object"),
        ("in.json", '[{"prompt": "a"},', "not a valid JSON array"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_what_is_ambiguous_is_named(name, content, message):
    with pytest.raises(StartupError, match=message):
        read(content, name)


@pytest.mark.parametrize("separator", ",;\t")
def test_any_cells_come_back_unchanged(separator):
    rng = random.Random(separator)
    pieces = ["a", "007", " ", ",", ";", "\t", '"', "\n", "\r\n", "\r", "=1", "\0", "\u2028", "\\"]
    for _ in range(40):
        cells = ["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(15)]
        rows = [[f"0{row}", *cells[row::3]] for row in range(3)]
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=separator).writerows([["", "prompt", "x", "x", "", "X "], *rows])
        content = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig"]))
        assert rewritten(content, "in.csv", "out.csv") == content
        lines = rewritten(content, "in.csv", "out.jsonl").decode().splitlines()
        assert [[*json.loads(line).values()] for line in lines] == rows
        stored = pq.read_table(io.BytesIO(rewritten(content, "in.csv", "out.parquet")))
        assert [[*row.values()] for row in stored.to_pylist()] == rows


def test_json_keeps_its_spelling_and_its_gaps():
    content = b'{"prompt":"a","n":1.10,"deep":{"x":[1e400,null]},"gap":NaN}\n'
    content += b'{"prompt":"b","n":123456789012345678901234567890,"new":null}\n'
    assert rewritten(content, "in.jsonl", "out.jsonl") == content
    first, _ = texts(read(content, "in.jsonl")[0])
    assert first == ["a", "1.10", '{"x":[1e400,null]}', "", ""]


def test_parquet_keeps_its_types():
    columns = {
        "prompt": pa.array(["a"]).dictionary_encode(),
        "id": pa.array([2**63 + 1], pa.uint64()),
        "share": pa.array([0.1], pa.float32()),
        "price": [Decimal("1.10")],
        "at": pa.array([1], pa.timestamp("ns")),
        "tags": [["x"]],
        "age": pa.array([90], pa.duration("s")),
        "key": pa.array([UUID(int=7).bytes], pa.uuid()),
    }
    content = parquet_of(given := pa.table(columns))
    after = pq.read_table(io.BytesIO(rewritten(content, "in.parquet", "out", {"stars": [5]})))
    assert after.drop_columns("stars") == pq.read_table(io.BytesIO(content))
    assert (after.num_columns, after["stars"].type) == (given.num_columns + 1, pa.int64())
    at = "1970-01-01 00:00:00.000000001"
    assert texts(read(content)[0]) == [
        ["a", str(2**63 + 1), "0.1", "1.10", at, '["x"]', "PT90S", str(UUID(int=7))]
    ]


@pytest.mark.parametrize("said", ["=1+1", " @SUM(A1)", "+cmd|x", "- Oak", "\t=1", "\n=1", "-2+3"])
def test_what_a_model_wrote_is_no_formula(said):
    added = {"answer": [said], "number": ["-2.5"]}
    text = rewritten("prompt\n=2+2\n", "in.csv", "out.csv", added).decode()
    assert [*csv.reader(io.StringIO(text, newline=""))][1] == ["=2+2", f"'{said}", "-2.5"]
    assert json.loads(rewritten("prompt\nx\n", "in.csv", "out.jsonl", added))["answer"] == said


@pytest.mark.parametrize("separator", ";\t|")
def test_nor_does_a_spreadsheet_that_splits_at_another_separator_find_one(separator):
    content = rewritten("prompt\nx\n", "in.csv", "out.csv", {"answer": [f"a{separator}=1+1"]})
    assert content.decode().splitlines()[1] == f'"x","a{separator}=1+1"'


def test_an_output_is_replaced_whole_and_only_if_it_is_ours(tmp_path):
    def fail(file):
        file.write(b"half")
        raise KeyboardInterrupt

    path, answer = tmp_path / "out.csv", RowAnswer("a\0b", True)
    with table_output(path, False) as output:
        output.add(b"key", answer)
        output.replace(lambda file: file.write(b"first"))
        with pytest.raises(KeyboardInterrupt):
            output.replace(fail)
        with pytest.raises(StartupError, match="another"), table_output(path, True):
            pass
    with table_output(path, False) as output:
        assert (path.read_bytes(), output.get(b"key")) == (b"first", answer)
        path.write_bytes(b"corrected by hand")
        with pytest.raises(StartupError, match="has been edited"):
            output.replace(lambda file: file.write(b"second"))
    with pytest.raises(StartupError, match="has been edited"), table_output(path, False):
        pass
    assert path.read_bytes() == b"corrected by hand"
    with table_output(path, True) as output:
        output.replace(lambda file: file.write(b"third"))
        assert (path.read_bytes(), output.get(b"key")) == (b"third", None)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["out.csv", "out.csv.answers"]


def test_another_file_in_the_answers_place_is_left_alone(tmp_path):
    (notes := tmp_path / "out.csv.answers").write_text("My notes")
    with pytest.raises(StartupError, match="answers"), table_output(tmp_path / "out.csv", True):
        pass
    assert notes.read_text() == "My notes"
