import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import msgspec
import pytest
from huggingface_hub import constants, errors

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import read_config
from sapwood.models.pinning import pin_commits
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.drafts.standalone import draft_settings
from tests.checkpoints import tiny_checkpoint


def fetch_config(name, download_dir=None):
    return Checkpoint(str(name), download_dir=download_dir).fetch(["config.json"])


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_folder_loads_neither_torch_nor_the_hub_client(tmp_path):
    script = (
        "import sys; from sapwood.models.checkpoint import Checkpoint;"
        "print(Checkpoint(sys.argv[1]).fetch([]));"
        "assert not {'torch', 'huggingface_hub'} & sys.modules.keys()"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output.strip() == str(tmp_path)


def test_a_cached_model_needs_no_network(offline, tmp_path, capsys):
    repository, commit = tmp_path / "models--grove--oak", "a" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert fetch_config("grove/oak", str(tmp_path)) == snapshot.resolve()
    assert capsys.readouterr().err == ""


def test_a_model_that_was_cached_by_patterns_needs_no_network(monkeypatch, tmp_path, caplog):
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--grove--oak", "a" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    listing = dict.fromkeys(["config.json", "a.model"], trees.TreeCacheEntry(2, "b" * 40))
    trees.write_tree_cache(str(repository), commit, listing)
    checkpoint = Checkpoint("grove/oak", commit, str(tmp_path))
    assert checkpoint.fetch(["config.json"]) == snapshot and not caplog.text
    assert checkpoint.fetch(["*.model"]) == snapshot and "a.model" in caplog.text


def test_missing_models(offline, tmp_path):
    (tmp_path / "model.bin").touch()
    for name, message in [
        (tmp_path / "absent", "folder .*absent does not exist"),
        (tmp_path / "model.bin", "is a file"),
        ("not a name", "neither a folder nor a model"),
        ("grove/oak", "grove/oak .* cannot be downloaded"),
    ]:
        with pytest.raises(StartupError, match=message) as caught:
            fetch_config(name, str(tmp_path))
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        (errors.RepositoryNotFoundError, "check the name"),
        (errors.GatedRepoError, "accept its terms"),
        (errors.RevisionNotFoundError, "--revision"),
    ],
)
def test_each_refusal_by_the_hub_has_its_own_fix(monkeypatch, tmp_path, refusal, message):
    def refuse(*args, **options):
        raise refusal.__new__(refusal)  # its constructor needs an HTTP response

    monkeypatch.setattr(huggingface_hub, "model_info", refuse)
    with pytest.raises(StartupError, match=message):
        fetch_config("grove/oak", str(tmp_path))


def test_a_worker_reads_the_commits_that_its_server_started_with(monkeypatch, tmp_path):
    old, new = "a" * 40, "b" * 40
    commits = {old: tiny_checkpoint(tmp_path / old), new: tiny_checkpoint(tmp_path / new, "qwen3")}
    branches = {None: old}

    def model_info(name, revision, **_):
        commit = branches.get(revision, revision)
        files = [SimpleNamespace(rfilename=file.name) for file in commits[commit].iterdir()]
        return SimpleNamespace(sha=commit, siblings=files)

    def download(name, file, revision, **_):
        commit = branches.get(revision, revision)
        (folder := tmp_path / name / commit).mkdir(parents=True, exist_ok=True)
        return shutil.copy(commits[commit] / file, folder)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    draft = {"speculative_algorithm": "standalone", "speculative_draft_model_path": "grove/acorn"}
    given = ModelSettings(
        "grove/oak", tokenizer_path="grove/bark", download_dir=str(tmp_path), **draft
    )
    settings = pin_commits(given)
    branches[None] = new
    assert given.commits == ()
    assert dict(pin_commits(settings).commits) == {
        f"grove/{name}": old for name in ("oak", "bark", "acorn")
    }
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(settings), type=ModelSettings)
    for own in sent, draft_settings(sent, read_config(sent)):
        assert read_config(own).model_type == "llama"
        assert not any("q_norm" in name for name in Checkpoint.of(own).tensors())
    assert read_config(ModelSettings("grove/oak", download_dir=str(tmp_path))).model_type == "qwen3"

    monkeypatch.setattr(huggingface_hub, "model_info", asked := Mock())
    assert read_config(sent) and Checkpoint.of(sent).tensors()
    asked.assert_not_called()  # all is here, and a round trip for each file would slow the start


def test_a_folder_has_no_revision(tmp_path):
    with pytest.raises(StartupError, match="--revision"):
        pin_commits(ModelSettings(tmp_path, revision="v2"))
