import subprocess
import sys

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from sapwood.models.checkpoint import fetch
from sapwood.protocol.errors import StartupError


def fetch_config(name, download_dir=None):
    return fetch(str(name), ["config.json"], revision=None, download_dir=download_dir)


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_folder_loads_neither_torch_nor_the_hub_client(tmp_path):
    script = (
        "import sys; from sapwood.models.checkpoint import fetch;"
        "print(fetch(sys.argv[1], [], revision=None, download_dir=None));"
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


def test_missing_models(offline, tmp_path):
    (tmp_path / "model.gguf").touch()
    for name, message in [
        (tmp_path / "absent", "folder .*absent does not exist"),
        (tmp_path / "model.gguf", "is a file"),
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
