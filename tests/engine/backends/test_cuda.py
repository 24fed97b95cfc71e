import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tokenpace import Batch, InputError, ModelError, Request, Settings
from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.provider import ModelFiles
from tokenpace.engine.backends.pytorch import private
from tokenpace.engine.backends.pytorch.model import open_backend
from tokenpace.engine.backends.pytorch.weights import precision_options
from tokenpace.engine.backends.registry import provider_of
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.precision import BF16, FP16, FP32, INT4, INT8
from tokenpace.engine.core.target import Target
from tokenpace.engine.models.folders import read_folder

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
GREEDY = Settings(temperature=0, max_tokens=16)


@needs_gpu
def test_fp32_equals_transformers(engine, llama):
    prompts = ["Hello", "Once upon a time there was"]
    result = engine.batch(Batch(target=f"{llama}@cuda/fp32", prompts=prompts, raw=True, settings=GREEDY))
    assert [record.run.token_ids for record in result.records] == [tiny.reference_ids(llama, p, 16)[1] for p in prompts]


@needs_gpu
@pytest.mark.parametrize("precision", [each.name for each in (FP32, FP16, BF16, INT8, INT4)])
def test_each_precision_runs_and_unloads(engine, llama, precision):
    if precision not in engine.devices()[0].precisions:
        pytest.skip(engine.devices()[0].missing_precisions[precision])
    run = engine.generate(
        Request(target=f"{llama}@cuda/{precision}", prompt="Hi", settings=GREEDY.replace(ignore_eos=True))
    )
    assert (run.target, run.runtime.weights, run.completion_tokens) == (f"{llama}@cuda:0/{precision}", precision, 16)
    loaded = torch.cuda.memory_allocated()
    assert run.peak_memory_bytes >= loaded
    engine.models.unload()
    assert torch.cuda.memory_allocated() < loaded


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without an NVIDIA GPU")
def test_cuda_is_refused_and_not_replaced(engine, llama):
    with pytest.raises(ModelError, match=r"cuda/\w+ cannot run here: .*(driver|CUDA).* It can run on .*cpu"):
        engine.generate(Request(target=f"{llama}@cuda", prompt="Hi"))


@pytest.fixture
def bitsandbytes_as_on_a_gpu(monkeypatch):
    """On a processor with bf16 it has a kernel of its own, which Tokenpace never uses and few widths suit."""
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


def open_on_cpu(folder, precision):
    return open_backend(ModelFiles(Target("m", "cpu", precision), folder, folder, False))


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.slow
def test_the_quantised_path_loads_and_computes_on_the_cpu_too(bitsandbytes_as_on_a_gpu, llama, precision, caplog):
    backends = [open_on_cpu(llama, name) for name in ("fp32", precision)]
    exact, rough = (backend.step([Feed(1, 0, [1, 40, 41])])[0] for backend in backends)
    assert (backends[1].runtime.weights, backends[1].runtime.compute, backends[1].warnings) == (precision, "bf16", ())
    assert 0.8 < np.corrcoef(exact, rough)[0, 1] < 1
    assert "will be cast" not in caplog.text


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_quantised_weights_compute_in_bf16_where_the_gpu_has_it(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    for precision in ("int8", "int4"):
        options = precision_options(Target("m", "cuda", precision).precision_record, torch.device("cuda"))
        assert options["dtype"] == options["quantization_config"].bnb_4bit_compute_dtype == dtype


def test_the_loader_refuses_a_precision_that_it_does_not_know(llama):
    for precision in ("auto", "int3"):
        with pytest.raises(InputError, match="has no precision"):
            open_backend(ModelFiles(Target.recorded(f"m@cpu/{precision}"), llama, llama, False))


@pytest.mark.slow
def test_experts_are_counted_as_unquantised(bitsandbytes_as_on_a_gpu, engine, tmp_path):
    sizes = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    folder = tiny.save_model(tmp_path / "experts", "qwen3_moe", **sizes)
    backend, int4 = open_on_cpu(folder, "int4"), Target("m", "cuda", "int4").precision_record
    estimate = provider_of("cuda").weight_bytes(read_folder(folder), int4)
    assert estimate == pytest.approx(backend._model.get_memory_footprint(), rel=0.1)
    assert "does not quantise a mixture's experts" in backend.warnings[0]
    qwen3_30b = {"num_experts": 128, "num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 768}
    source = Source("m", "r", True, {}, qwen3_30b, 30_532_122_624)
    assert provider_of("cuda").weight_bytes(source, int4) == pytest.approx(59e9, rel=0.01)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """As torch describes one, though nothing can run on it."""

    def install(major, minor, built_for=("sm_75", "sm_80", "sm_86", "sm_90a")):
        gpu = SimpleNamespace(name="GPU", major=major, minor=minor, total_memory=10**10)
        answers = {"is_available": True, "device_count": 1, "get_device_properties": gpu, "get_arch_list": built_for}
        fake = SimpleNamespace(**{name: lambda *_, answer=answer: answer for name, answer in answers.items()})
        with monkeypatch.context() as patch:
            patch.setattr("ctypes.CDLL", lambda name: None)
            patch.setattr(torch, "cuda", fake)
            devices = provider_of("cuda").find_devices()
        monkeypatch.setattr(type(provider_of("cuda")), "find_devices", lambda self: devices)
        monkeypatch.setattr(type(provider_of("cuda")), "free_memory", lambda self, device: 10**10)
        return devices[0]

    return install


@pytest.mark.parametrize(
    ("gpu", "usable"),
    [((6, 1), False), ((7, 0), False), ((8, 9), True), ((12, 0), False), ((12, 0, ["sm_90", "compute_90"]), True)],
)
def test_auto_passes_over_a_gpu_that_torch_has_no_kernels_for(pretend_gpu, engine, llama, gpu, usable):
    assert (pretend_gpu(*gpu).unavailable is None) == usable
    assert (engine.models.check(str(llama)).choose().target.device == "cuda:0") == usable


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without an NVIDIA GPU")
def test_auto_falls_back_from_a_gpu_that_cannot_load_and_says_so(pretend_gpu, engine, llama):
    pretend_gpu(8, 6)
    request = Request(target=f"{llama}@auto/bf16", prompt="Hi", settings=GREEDY)
    for _ in range(2):
        run = engine.generate(request)
        assert (run.target, "could not be loaded on cuda:0" in run.warnings[0]) == (f"{llama}@cpu/bf16", True)
    with pytest.raises(ModelError, match="could not be loaded"):
        engine.generate(Request(target=f"{llama}@cuda", prompt="Hi"))


@pytest.mark.slow
def test_embeddings_are_counted_in_16_bits(bitsandbytes_as_on_a_gpu, llama):
    for name in ("int8", "int4"):
        estimate = provider_of("cuda").weight_bytes(read_folder(llama), Target("m", "cuda", name).precision_record)
        assert 1 <= estimate / open_on_cpu(llama, name)._model.get_memory_footprint() + 0.01 < 1.15, name
    qwen3_8b = Source(
        "m", "r", True, {}, {"vocab_size": 151936, "hidden_size": 4096, "tie_word_embeddings": False}, 8.19e9
    )
    assert provider_of("cuda").weight_bytes(qwen3_8b, INT8) == pytest.approx(9.4e9, rel=0.01)


@pytest.mark.parametrize(("gpu", "chosen"), [((7, 5), "cuda:0/fp32"), ((8, 0), "cuda:0/bf16")])
def test_gemma_is_never_computed_in_fp16(pretend_gpu, engine, tmp_path, gpu, chosen):
    pretend_gpu(*gpu)
    check = engine.models.check(str(tiny.save_model(tmp_path / "gemma", "gemma3_text")))
    assert str(check.choose().target).endswith(chosen)
    for precision in ("fp16", "int4", "int8") if gpu < (8, 0) else ("fp16",):
        with pytest.raises(InputError, match="overflow fp16"):
            check.choose("cuda", precision)


def test_cudnns_attention_is_off_once_a_model_loads(llama):
    torch.backends.cuda.enable_cudnn_sdp(True)
    open_on_cpu(llama, "fp32")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.slow
def test_cuda_graphs_can_be_recorded_on_a_thread_that_did_not_import_them():
    from torch._inductor import cudagraph_trees

    def container():
        private.allow_cuda_graphs_on_this_thread()
        return cudagraph_trees.get_container(0)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(container).result().device_index == 0


def with_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.fixture
def fetched(monkeypatch):
    """The kernels that transformers asks the Hub for, on a machine where it believes there is an H100."""
    from transformers.integrations import hub_kernels

    asked = []
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda name, **_: asked.append(name) or 1 / 0, raising=False)
    for quantiser in ("finegrained_fp8", "mxfp4"):
        cuda = SimpleNamespace(
            is_available=lambda: True, get_device_capability=lambda: (9, 0), empty_cache=lambda: None
        )
        pretending = SimpleNamespace(**vars(torch) | {"cuda": cuda})
        monkeypatch.setattr(f"transformers.quantizers.quantizer_{quantiser}.torch", pretending)
    return asked


def test_an_fp8_checkpoint_is_expanded_and_fetches_no_kernel(fetched, tmp_path):
    folder = tiny.save_model(
        tmp_path / "fp8", hidden_size=128, intermediate_size=128, num_key_value_heads=4, head_dim=32
    )
    exact, weights = (
        open_on_cpu(folder, "fp32").step([Feed(1, 0, [1, 40, 41])]),
        load_file(folder / "model.safetensors"),
    )
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name], weights[f"{name}_scale_inv"] = (
            (weights[name] * 64).to(torch.float8_e4m3fn),
            torch.full((1, 1), 1 / 64),
        )
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    rough = open_on_cpu(folder, "fp32").step([Feed(1, 0, [1, 40, 41])])
    assert fetched == []
    assert 0.9 < np.corrcoef(exact[0], rough[0])[0, 1] < 1


def test_an_mxfp4_checkpoint_is_expanded_and_fetches_no_kernel(fetched, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 2, "num_experts_per_tok": 1}
    folder = tiny.save_model(tmp_path / "mxfp4", "gpt_oss", **sizes)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with_config(folder, quantization_config={"quant_method": "mxfp4"})
    for precision in ("bf16", "fp32"):
        assert np.isfinite(open_on_cpu(folder, precision).step([Feed(1, 0, [1, 40, 41])])).all(), precision
    assert fetched == []


def test_a_config_cannot_name_an_attention_kernel_on_the_hub(fetched, tmp_path):
    folder = with_config(tiny.save_model(tmp_path / "model"), attn_implementation="kernels-community/flash-attn2")
    assert open_on_cpu(folder, "fp32").runtime.details["paged"]
    assert fetched == []


@pytest.fixture
def small_gpu(pretend_gpu, script, engine, roomy_llama, monkeypatch):
    """A GPU with room for the model twice, or for the model once and the KV cache of some thousand tokens."""
    pretend_gpu(8, 6)
    size = engine.models.check(str(roomy_llama)).choose("cuda", "bf16").memory_bytes
    monkeypatch.setattr(type(engine._local.placer), "budget", lambda self, device: 2 * size)
    list(engine.models.load(f"{roomy_llama}@cuda/fp16"))

    def ask(tokens):
        settings = Settings(max_tokens=2)
        return Request(
            target=f"{roomy_llama}@cuda/bf16", prompt="", raw=True, prompt_ids=[9] * tokens, settings=settings
        )

    return ask


def test_a_lone_request_makes_room_on_a_gpu_or_is_refused_with_advice(small_gpu, engine):
    engine.generate(small_gpu(100))
    assert len(engine.models.loaded()) == 2
    assert engine.generate(small_gpu(3000)).error is None
    assert len(engine.models.loaded()) == 1, "the idle model did not make room for the KV cache"
    with pytest.raises(ModelError, match=r"16,000 tokens, and the GPU has room for .* Shorten the prompt"):
        engine.generate(small_gpu(16_000))
    assert engine.generate(small_gpu(100)).error is None
