import shutil

import pytest
import torch

import sapwood
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import edit_json, store, stored, their_model
from tests.updates.replies import GREEDY, PROMPT, assert_made_by


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_round_of_training(checkpoints, device, monkeypatch, tmp_path):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    settings = {"device": device, "dtype": "float32", "skip_tokenizer_init": True}
    settings |= {"max_total_tokens": 1 << 21, "cuda_graph_max_bs": 4}  # 1 GiB of KV
    with sapwood.Engine(checkpoints.old, load_format="dummy", **settings) as engine:

        def generate():
            return engine.generate(input_ids=PROMPT, sampling_params=GREEDY, return_logprob=True)

        generate()
        success, _, num_paused = engine.update_weights_from_disk(checkpoints.old)
        assert (success, num_paused) == (True, 0)
        assert_made_by(checkpoints.old, generate())

        trained = their_model(checkpoints.new).to(device)
        assert engine.update_weights_from_tensor(trained.named_parameters(), weight_version="1")[0]
        assert engine.get_model_info()["weight_version"] == "1"
        assert_made_by(checkpoints.new, generate())

        for bad in [("oak", torch.ones(2))], [("oak", [1.0])], [], 7:
            success, message = engine.update_weights_from_tensor(bad)
            assert not success and message.startswith("named_tensors: ")
        assert not engine.update_weights_from_disk(checkpoints.old / "none")[0]
        other = shutil.copytree(checkpoints.new, tmp_path / "other")
        edit_json(other / "generation_config.json", eos_token_id=[2, 7])
        assert "eos_token_id differs" in engine.update_weights_from_disk(other)[1]
        _, message = engine.update_weights_from_distributed(load_format="flattened_bucket")
        assert message.startswith("load_format: ")

        free_bytes = device == "cuda" and torch.cuda.mem_get_info()[0]
        engine.release_memory_occupation()
        if device == "cuda":
            assert torch.cuda.mem_get_info()[0] >= free_bytes + (900 << 20)
        with pytest.raises(ValueError, match="resume_memory_occupation"):
            generate()
        engine.resume_memory_occupation()
        assert_made_by(checkpoints.new, reply := generate())
        assert reply["meta_info"]["cached_tokens"] == 0
        name = "model.layers.0.self_attn.k_proj.bias"
        assert engine.get_weights_by_name(name, 3) == stored(checkpoints.new)[name][:3].tolist()


@pytest.mark.long
@pytest.mark.parametrize("tp_size", [1, 2])
def test_an_adapter_and_drafts_go_on_over_the_new_weights(checkpoints, tp_size, tmp_path):
    from tests.adapters.making import adapted_model, make_adapter

    adapter = make_adapter(tmp_path, checkpoints.old)
    settings = {
        "device": "cpu",
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "tp_size": tp_size,
    }
    settings |= {"lora_paths": [f"oak={adapter}"], "speculative_algorithm": "ngram"}
    with sapwood.Engine(checkpoints.old, max_total_tokens=1024, **settings) as engine:
        for folder in checkpoints:
            assert engine.update_weights_from_tensor(stored(folder))[0]
            engine.release_memory_occupation()
            engine.resume_memory_occupation()
            output = engine.generate(None, GREEDY, PROMPT, lora_path="oak")["output_ids"]
            logits = adapted_model(folder, adapter)(torch.tensor([PROMPT + output[:-1]])).logits
            assert output == logits[0, -len(output) :].argmax(1).tolist()


def test_files_that_change_beside_a_server_change_no_answer(tmp_path, smollm):
    folder = tiny_checkpoint(tmp_path / "own", tokenizer_from=smollm)
    other = shutil.copytree(folder, tmp_path / "other")
    with sapwood.Engine(folder, device="cpu") as engine:
        (other / "chat_template.jinja").write_text("{{ messages[-1].content }}")
        assert "chat template differs" in engine.update_weights_from_disk(other)[1]
        vocabulary = (other / "tokenizer.json").read_text()
        (other / "tokenizer.json").write_text(vocabulary.replace("<repo_name>", "<oak>"))
        assert "tokenizer differs" in engine.update_weights_from_disk(other)[1]

        store(folder, {name: -x for name, x in stored(folder).items()})
        (replica,) = engine._core.supervisor.replicas
        assert "written again" in replica._replace()
