import pytest
import torch

from sapwood.kernels.backend import choose_backend
from sapwood.kernels.cpu import extension
from sapwood.kernels.interface import Heads, Norm
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings


def backend_on(device, **switches):
    return choose_backend(
        ModelSettings("any", **switches), [Heads(4, 2, 64)], torch.device(device), torch.float32
    )


@pytest.mark.parametrize("name", ["triton", "flashinfer"])
def test_a_gpu_backend_on_a_cpu_gives_way_with_a_warning(name, caplog):
    backend = backend_on("cpu", attention_backend=name, sampling_backend=name)
    assert name not in (backend.attention_name, backend.sampling_name)
    assert f"--attention-backend {name} needs a GPU" in caplog.text
    assert f"--sampling-backend {name} needs a GPU" in caplog.text


@pytest.mark.gpu
def test_flashinfer_that_is_not_installed_gives_way_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(
        "sapwood.kernels.backend.find_spec", lambda name: None if name == "flashinfer" else name
    )
    backend = backend_on("cuda", attention_backend="flashinfer", sampling_backend="flashinfer")
    assert backend.attention_name == backend.sampling_name == "triton"
    assert "flashinfer is not installed" in caplog.text


def test_torch_compile_compiles_the_same_arithmetic(monkeypatch):
    # Trying out the compiler, and compiling its headers ahead, take longer than these few kernels.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", True)
    monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)
    torch.manual_seed(0)
    x, weight, norm = torch.randn(3, 16), torch.randn(24, 16), Norm(torch.randn(16), 1e-5)
    counters = torch._dynamo.utils.counters["stats"]
    num_graphs = counters["unique_graphs"]
    got = backend_on("cpu", enable_torch_compile=True).ops.linear(x, weight, norm=norm, gated=True)
    assert counters["unique_graphs"] > num_graphs
    torch.testing.assert_close(got, ReferenceOps().linear(x, weight, norm=norm, gated=True))


def test_what_rounds_by_the_batch_is_refused_beside_deterministic_inference():
    with pytest.raises(StartupError, match="--enable-torch-compile rounds by the batch"):
        backend_on("cpu", enable_torch_compile=True, enable_deterministic_inference=True)


def test_a_card_without_e4m3_is_told_to_use_e5m2(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    with pytest.raises(StartupError, match="which A100 is not: use fp8_e5m2"):
        backend_on("cuda", kv_cache_dtype="fp8_e4m3")


def test_a_cpu_extension_that_cannot_load_counts_as_missing(monkeypatch, caplog):
    def refuse(name):
        raise ImportError("GLIBCXX_3.4.30 not found")

    monkeypatch.setattr(extension, "import_module", refuse)
    assert not extension.is_built.__wrapped__()
    assert "GLIBCXX_3.4.30" in caplog.text
