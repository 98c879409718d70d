"""What comes back from any tier gives the bits that computing it again would."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from sapwood.protocol.settings import ModelSettings
from sapwood.worker.serve import rank_calls
from sapwood.worker.startup import tiers
from tests.adapters.making import make_adapter
from tests.models.gguf.test_models import family_file
from tests.tiers.driving import answer, answers, entries_in, exact_worker, tokens, written
from tests.worker.test_loop import make_request

every_kind = pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
PROMPT = tokens(300)


@every_kind
def test_conversations_that_outgrow_the_pool_come_back_from_the_host(folder_of, family):
    worker = exact_worker(folder_of(family), max_total_tokens=1024, host_cache_gb=0.03)
    cold = exact_worker(folder_of(family), disable_radix_cache=True)
    prompts = [tokens(330, seed) for seed in range(8)]
    for turn in range(3):
        found = answers(worker, prompts)
        assert [each for each, _ in found] == [each for each, _ in answers(cold, prompts)]
        for prompt, ((reply, _), num_cached) in zip(prompts, found, strict=True):
            assert not turn or num_cached >= len(prompt) - 70 - 4 - 64
            prompt += reply + tokens(70, turn)
    load = worker.load()
    assert load.host_hit_tokens > 2000 and load.host_tokens and not load.disk_hit_tokens
    assert worker.flush_cache() and not worker.load().host_tokens
    assert answer(worker, prompts[0])[1] == 0


@every_kind
def test_another_worker_finds_a_prefix_in_the_folder(folder_of, family, tmp_path):
    first, second = (exact_worker(folder_of(family), cache_dir=tmp_path) for _ in range(2))
    expected, num_cached = answer(first, PROMPT)
    assert num_cached == 0 and written(first)
    found, num_cached = answer(second, PROMPT)
    assert found == expected and num_cached >= len(PROMPT) - 64
    assert second.load().disk_hit_tokens == num_cached


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_another_machine_finds_a_prefix_in_the_server(folder_of, family, remote, tmp_path):
    """With its own copy of the weights. It then keeps the prefix in its own folder."""
    copy = shutil.copytree(folder_of(family), tmp_path / "copy", copy_function=shutil.copy)
    first = exact_worker(folder_of(family), cache_url=remote.url)
    second = exact_worker(copy, cache_url=remote.url, cache_dir=tmp_path / "cache")
    expected, _ = answer(first, PROMPT)
    written(first)
    found, num_cached = answer(second, PROMPT)
    assert found == expected and second.load().remote_hit_tokens == num_cached > 200
    assert second.flush_cache()
    assert answer(second, PROMPT) == (expected, num_cached)
    assert second.load().disk_hit_tokens == num_cached


def changed_copy(folder, target):
    """In one value, with the size and the times that it had."""
    file = shutil.copytree(folder, target) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][PROMPT[0], 5] += 1
    save_file(tensors, file, {"format": "pt"})
    shutil.copystat(folder / file.name, file)
    return target


def test_nothing_else_matches(folder_of, tmp_path):
    folder, store = folder_of(), {"cache_dir": tmp_path / "cache"}
    answer(first := exact_worker(folder, **store), PROMPT)
    written(first)
    others = [
        (changed_copy(folder, tmp_path / "changed"), {}),
        (folder, {"kv_cache_dtype": "fp8_e4m3"}),
        (folder, {"torchao_config": "int8wo"}),
        (folder, {"json_model_override_args": {"rms_norm_eps": 0.1}}),
        (folder, {"load_format": "dummy"}),
    ]
    for model, settings in others if not torch.cuda.is_available() else others[:1]:
        assert answer(exact_worker(model, **store, **settings), PROMPT)[1] == 0, settings
    same = exact_worker(folder, **store, max_total_tokens=2048, chunked_prefill_size=100)
    assert answer(same, PROMPT, cache_salt="tenant")[1] == 0
    assert answer(same, PROMPT)[1] > 0


def test_a_gguf_file_that_is_written_anew_matches_only_its_own_contents(tmp_path):
    for kind, is_found in ("Q8_0", False), ("Q4_0", False), ("Q8_0", True):
        file = family_file(tmp_path / "model", "llama", {"proj": kind})
        worker = exact_worker(file, cache_dir=tmp_path / "cache")
        assert bool(answer(worker, PROMPT)[1]) == is_found and written(worker)


def test_other_code_of_the_same_version_matches_nothing(folder_of, tmp_path, monkeypatch):
    (source := tmp_path / "code" / "kernels" / "pages.py").parent.mkdir(parents=True)
    monkeypatch.setattr(tiers, "_PACKAGE", tmp_path / "code")
    for layout, is_found in ("rows", False), ("columns", False), ("rows", True):
        source.write_text(f"LAYOUT = {layout!r}")
        worker = exact_worker(folder_of(), cache_dir=tmp_path / "cache")
        assert bool(answer(worker, PROMPT)[1]) == is_found and written(worker)


def test_a_key_ends_with_its_tenant_unless_tenants_share_the_cache(folder_of, tmp_path):
    worker = exact_worker(folder_of("qwen3_5_text"), cache_dir=tmp_path)

    def count_owners_after(**fields):
        answer(worker, PROMPT, **fields)
        assert worker.flush_cache()
        return len({path.name[-8:] for path in entries_in(tmp_path)})

    assert count_owners_after(tenant="ash", cache_salt="1 ash") == 1
    assert count_owners_after(tenant="ash", cache_salt="2 ash") == 1
    assert count_owners_after(tenant="elm", cache_salt="1 elm") == 2
    assert count_owners_after(tenant="ash") == 3
    assert answer(worker, PROMPT, tenant="elm")[1] > 0


def test_an_adapter_is_known_by_its_files_and_not_by_its_id(folder_of, tmp_path):
    folder = folder_of()
    ash, elm = (make_adapter(tmp_path / str(seed), folder, seed) for seed in (1, 2))
    first, second = (exact_worker(folder, cache_dir=tmp_path, enable_lora=True) for _ in range(2))
    first.runner.adapters.load(1, str(ash))
    second.runner.adapters.load(1, str(elm))
    second.runner.adapters.load(2, str(ash))
    expected, _ = answer(first, PROMPT, adapter=1)
    written(first)
    assert answer(second, PROMPT)[1] == answer(second, PROMPT, adapter=1)[1] == 0
    found, num_cached = answer(second, PROMPT, adapter=2)
    assert found == expected and num_cached > 200


def test_entries_follow_the_weights_through_updates_and_released_memory(folder_of, tmp_path):
    folder, settings = folder_of(), {"cache_dir": tmp_path / "cache", "host_cache_gb": 0.01}
    changed = changed_copy(folder, tmp_path / "changed")
    worker = exact_worker(folder, **settings)
    calls = rank_calls(worker.runner, ModelSettings(folder, dtype="float32"))

    def after_update(stage, *arguments):
        assert worker.flush_cache()
        calls[stage](*arguments)
        calls["apply_weights"]()
        return answer(worker, PROMPT)

    old, _ = answer(worker, PROMPT)
    new, num_cached = after_update("stage_checkpoint", str(changed), "auto")
    assert new != old and num_cached == 0
    found, num_cached = after_update("stage_checkpoint", str(folder), "auto")
    assert found == old and num_cached > 200
    assert answer(exact_worker(changed, **settings), PROMPT) == (new, num_cached)

    assert worker.flush_cache()
    calls["release_memory"](["kv_cache"])
    calls["resume_memory"](["kv_cache"])
    assert answer(worker, PROMPT) == (old, num_cached)

    calls["take_piece"]("model.norm.weight", "float32", [64], 0, bytes(256))
    assert after_update("stage_tensors")[1] == 0


def test_a_flush_first_writes_what_a_step_in_flight_has_held_back(folder_of, tmp_path):
    worker = exact_worker(folder_of(), cache_dir=tmp_path)
    worker.submit([make_request(0, PROMPT, 5, stop_token_ids=frozenset(range(256)))])
    while not worker.step():
        pass
    assert not worker.is_idle and worker.flush_cache()
    assert answer(worker, PROMPT)[1] > 200


def test_without_the_radix_cache_no_tier_is_used(folder_of, tmp_path):
    settings = {"cache_dir": tmp_path, "host_cache_gb": 0.01, "disable_radix_cache": True}
    worker = exact_worker(folder_of(), **settings)
    assert answer(worker, PROMPT)[1] == answer(worker, PROMPT)[1] == 0
    assert not entries_in(tmp_path)


@pytest.mark.gpu
def test_large_pages_under_graphs_and_overlap_never_race_a_step():
    """Copies of megabytes last long enough to meet the steps beside them."""
    settings = {"load_format": "dummy", "dtype": "bfloat16", "max_running_requests": 8}
    settings |= {"disable_cuda_graph": False, "cuda_graph_max_bs": 8, "chunked_prefill_size": 1024}
    shape = "benchmarks/shapes/qwen3-0.6b"
    worker = exact_worker(shape, **settings, max_total_tokens=6144, host_cache_gb=4.0)
    prompts = [tokens(1500, seed) for seed in range(12)]
    expected = [each for each, _ in answers(worker, prompts, 20)]
    for _ in range(4):  # so small a model's go down only once they have come back
        assert [each for each, _ in answers(worker, prompts, 20)] == expected
    assert worker.load().host_hit_tokens > 20_000
