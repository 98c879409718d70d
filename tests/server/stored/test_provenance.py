import re
import shutil
from pathlib import Path

import pytest

from sapwood.protocol.settings import ModelSettings
from sapwood.server.stored.provenance import provenance_of
from sapwood.storage.provenance import changes

FILES = {
    "model.safetensors": "weights",
    "generation_config.json": "config files",
    "tokenizer.json": "tokenizer and template files",
    "chat_template.jinja": "tokenizer and template files",
}


@pytest.fixture
def checkpoint(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name in FILES:
        (folder / name).write_bytes(bytes(200_000))
    return folder


def made_with(folder, **settings):
    return provenance_of(ModelSettings(str(folder), served_model_name="oak", **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float16"},
        {"quantization": "fp8"},
        {"torchao_config": "int8wo"},
        {"random_seed": 0},
        {"sampling_defaults": "openai"},
        {"preferred_sampling_params": {"stop": ["x" * 99]}},
        {"chat_template": "chatml"},
    ],
)
def test_a_setting_that_changes_answers_is_named(checkpoint, settings):
    flag = "--" + next(iter(settings)).replace("_", "-")
    assert changes(made_with(checkpoint), made_with(checkpoint, **settings)).startswith(flag)


@pytest.mark.parametrize(("name", "kind"), FILES.items())
def test_so_is_one_byte_of_a_file(checkpoint, name, kind):
    def of_all():
        files = {"chat_template": str(checkpoint / name), "lora_paths": [f"ash={checkpoint}"]}
        return made_with(checkpoint, **files)

    before = of_all()
    (checkpoint / name).write_bytes(bytes(199_999) + b"1")
    changed = changes(before, of_all())
    assert changed.startswith(kind) and "--chat-template" in changed
    assert ("adapter ash" in changed) == (kind in ("weights", "config files"))


def test_a_copy_at_another_speed_is_the_same(checkpoint):
    copy = shutil.copytree(checkpoint, checkpoint.with_name("copy"), copy_function=shutil.copy)
    (copy / "out.jsonl").touch()
    assert made_with(copy, max_running_requests=3, tp_size=2) == made_with(checkpoint)


def test_a_hub_model_goes_by_its_commit(smollm):
    if Path(smollm).is_dir():
        pytest.skip("needs the hub")
    assert re.fullmatch("commit [0-9a-f]{40}", provenance_of(ModelSettings(smollm))["weights"])
