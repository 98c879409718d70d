"""Finding a model's files, and refusing those that are damaged."""

import random
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest

from sapwood.cli.main import main
from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import read_config
from sapwood.models.gguf.files import choose, choose_projector
from sapwood.models.loader import read_checkpoint
from sapwood.models.pinning import pin_commits
from sapwood.protocol.blocks import KEPT_TYPES
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from tests.checkpoints import tiny_checkpoint
from tests.kernels.blocks import random_rows
from tests.models.driving import load, our_logits, random_ids
from tests.models.gguf.writing import converted, write

LISTED = [
    "README.md",
    "mmproj-F16.gguf",
    "Oak-BF16.gguf",
    "Oak-F16.gguf",
    "Oak-UD-Q4_K_XL.gguf",
    "Q4_K_M/Oak-Q4_K_M-00002-of-00002.gguf",
    "Q4_K_M/Oak-Q4_K_M-00001-of-00002.gguf",
    "oak.q8_0.gguf",
]


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return converted(tiny_checkpoint(tmp_path_factory.mktemp("plain")), "llama", {"proj": "Q8_0"})


def checked(path):
    """All that a start does before it reads a weight."""
    settings = ModelSettings(str(path))
    return read_checkpoint(read_config(settings), settings)


@pytest.mark.parametrize(
    ("tag", "index"),
    [(None, 6), ("latest", 6), ("f16", 3), ("Q4_K_XL", 4), ("Q8_0", 7), ("Oak-BF16.gguf", 2)],
)
def test_tags(tag, index):
    assert choose("org/oak", LISTED, tag) == LISTED[index]


def test_the_projector_is_the_nearest_in_place_and_then_in_bits():
    files = ["mmproj-F16.gguf", "mmproj-Q8_0.gguf", "a/mmproj-F32.gguf", "b/mmproj-Q4_0.gguf"]
    models = ["Oak-BF16.gguf", "c/Oak-Q4_K_M.gguf", "a/Oak-Q4_K_M.gguf"]
    assert [choose_projector(files, each) for each in models] == files[:3]


def test_a_tag_that_is_not_there_lists_those_that_are():
    assert choose("org/oak", LISTED[:4], None) == "Oak-BF16.gguf"
    with pytest.raises(StartupError, match="tag Q4_K: it has BF16, F16, Q4_K_M, Q4_K_XL, Q8_0"):
        choose("org/oak", LISTED, "Q4_K")
    with pytest.raises(StartupError, match="holds no GGUF model"):
        choose("org/oak", LISTED[:2], "F16")


def test_split_files(parts, tmp_path):
    whole, _ = (
        write(tmp_path / "whole", *parts),
        write(tmp_path / "m.gguf", *parts, split_max_tensors=9),
    )
    first, second, _ = sorted(tmp_path.glob("m-*.gguf"))
    logits = [our_logits(load(str(each)), random_ids(9)) for each in (whole, second, tmp_path)]
    assert logits[0].equal(logits[1]) and logits[0].equal(logits[2])
    stamp = Checkpoint(str(first)).stamp()
    second.write_bytes(second.read_bytes() + bytes(32))
    assert Checkpoint(str(first)).stamp() != stamp
    with pytest.raises(StartupError, match="is one of 3 parts"):
        checked(first.rename(tmp_path / "lone.gguf"))
    with pytest.raises(StartupError, match=r"00001-of-00003\.gguf does not exist"):
        checked(second)


def test_the_hub_gives_only_the_tags_files_and_then_the_cache_does(parts, tmp_path, monkeypatch):
    repo, commit, fetched = tmp_path / "models--org--oak", "c" * 40, []

    def download(name, file, **where):
        fetched.append(file)
        (path := repo / "snapshots" / commit / file).parent.mkdir(parents=True, exist_ok=True)
        (repo / "refs").mkdir(exist_ok=True)
        (repo / "refs" / "main").write_text(commit)
        if "mmproj" in file:  # of a kind that is passed over
            return write(path, {"general.architecture": "clip", "clip.projector_type": "ldp"})
        write(path.with_name("Oak-Q4_K_M.gguf"), *parts, split_max_tensors=12)
        return str(path)

    siblings = [SimpleNamespace(rfilename=each) for each in LISTED]
    with monkeypatch.context() as online:
        info = SimpleNamespace(sha=commit, siblings=siblings)
        online.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
        online.setattr(huggingface_hub, "hf_hub_download", download)
        online.setattr("sapwood.models.hub._PARALLEL_DOWNLOADS", 1)
        assert main(["pull", "org/oak:q4_k_m", "--download-dir", str(tmp_path)]) == 0
    assert fetched and set(fetched) <= {LISTED[1], *LISTED[5:7]}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    settings = pin_commits(ModelSettings("hf.co/org/oak:Q4_K_M", download_dir=str(tmp_path)))
    assert dict(settings.commits) == {"hf.co/org/oak:Q4_K_M": commit}
    assert read_config(settings).num_layers == 2


def test_the_engines_process_needs_no_torch(parts, tmp_path):
    code = (
        "import sys; from sapwood.engine.inputs.text_files import load_text, ModelSettings;"
        "from sapwood.models.pinning import pin_commits;"
        f"load_text(pin_commits(ModelSettings({write(tmp_path / 'm.gguf', *parts)!r})));"
        "assert not {'torch', 'gguf'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_large_file_that_is_cut_off_does_not_blame_its_header(parts, tmp_path, monkeypatch):
    """Nearly any real file is longer than a header may be."""
    data, path = Path(write(tmp_path / "m.gguf", *parts)).read_bytes(), tmp_path / "cut.gguf"
    path.write_bytes(data[:-40])
    for limit, message in (len(data) // 2, "cut off or damaged"), (100, "its header is over"):
        monkeypatch.setattr("sapwood.models.gguf.header._MAX_BYTES", limit)
        with pytest.raises(StartupError, match=message):
            checked(path)


def test_a_file_cut_anywhere_says_so(parts, tmp_path):
    data = Path(write(tmp_path / "m.gguf", *parts)).read_bytes()
    for size in [0, 3, *range(4, 6000, 97), len(data) // 2, len(data) - 40]:
        (path := tmp_path / f"{size}.gguf").write_bytes(data[:size])
        with pytest.raises(StartupError, match=r"(?i)download it again"):
            checked(path)


@pytest.mark.parametrize("name", KEPT_TYPES)
def test_a_block_of_damaged_weights_is_found(name):
    rows = random_rows(name, 3, 512)
    assert rows.is_finite()
    rows.data[1, -rows.type.num_bytes :] = 0xFF
    assert not rows.is_finite()


def test_damaged_weights_stop_the_start(parts, tmp_path):
    (metadata, tensors), name = parts, "blk.1.ffn_down.weight"
    damaged = np.full_like(tensors[name][0], 0xFF), "Q8_0"
    with pytest.raises(StartupError, match=r"damaged in or beside model\.layers\.1\.mlp\.down"):
        load(write(tmp_path / "m.gguf", metadata, tensors | {name: damaged}))


def test_a_folder_takes_no_tag(tmp_path):
    with pytest.raises(StartupError, match="takes no tag"):
        checked(f"{tmp_path}:Q4_K_M")


def test_any_damage_to_the_header_is_refused_or_harmless_in_little_memory(parts, tmp_path):
    data, rng = Path(write(tmp_path / "m.gguf", *parts)).read_bytes(), random.Random(0)
    checked(tmp_path / "m.gguf")
    places = [*range(700), *range(data.index(b"chat_template"), data.index(b"blk.1.attn_v"))]
    num_refused = 0
    tracemalloc.start()
    for trial in range(150):
        at, word = rng.choice(places), rng.choice([b"\xff" * 8, b"\x7f", b"\0", b"\0\0\1", b"\x09"])
        (path := tmp_path / f"{trial}.gguf").write_bytes(data[:at] + word + data[at + len(word) :])
        try:
            checked(path)
        except StartupError:
            num_refused += 1
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert num_refused > 100 and peak_bytes < 32 << 20


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "rwkv7"}, "architecture, rwkv7, is not supported"),
        ({"general.type": "mmproj"}, "give the model's own file"),
        ({"llama.block_count": 2**31 - 1}, "block_count is 2147483647"),
        ({"llama.context_length": 2**31 - 1}, "context_length is 2147483647"),
        ({"llama.attention.head_count": 0}, "describe no llama model"),
        ({"llama.embedding_length": "wide"}, "describe no llama model"),
        ({"llama.block_count": 3}, "lacks model.layers.2"),
        ({"llama.attention.clamp_kqv": 8.0}, "clamp_kqv is not supported"),
    ],
)
def test_absurd_metadata(parts, tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        checked(write(tmp_path / "m.gguf", parts[0] | changes, parts[1]))


def test_counts_and_places_that_would_take_any_memory(parts, tmp_path):
    key = struct.pack("<Q", 1) + b"k" + struct.pack("<IIQ", 9, 0, 2**40)
    (tmp_path / "array.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + key)
    with pytest.raises(StartupError, match="arrays have over"):
        checked(tmp_path / "array.gguf")
    twins = [struct.pack("<Q", 1) + x + struct.pack("<IQIQ", 1, 8, 0, 0) for x in (b"a", b"b")]
    data = b"GGUF" + struct.pack("<IQQ", 3, 2, 0) + b"".join(twins) + bytes(99)
    (tmp_path / "twins.gguf").write_bytes(data)
    with pytest.raises(StartupError, match="out of place"):
        checked(tmp_path / "twins.gguf")


def test_transformers_code_is_refused(parts, tmp_path):
    with pytest.raises(StartupError, match="give its original repository"):
        load(write(tmp_path / "m.gguf", *parts), model_impl="transformers")
