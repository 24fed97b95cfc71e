import pytest
import torch

from tests.support import tiny
from tokenpace import Batch, ModelError, Request, Settings
from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.pytorch.open import open_backend
from tokenpace.engine.core.target import PRECISIONS, Target

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
GREEDY = Settings(temperature=0, max_tokens=16)


@needs_gpu
def test_fp32_equals_transformers(engine, llama):
    prompts = ["Hello", "Once upon a time there was"]
    result = engine.batch(Batch(target=f"{llama}@cuda/fp32", prompts=prompts, settings=GREEDY))
    assert [record.run.token_ids for record in result.records] == [tiny.reference_ids(llama, p, 16)[1] for p in prompts]


@needs_gpu
@pytest.mark.parametrize("precision", PRECISIONS)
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
    with pytest.raises(ModelError, match=r"cuda/\w+ cannot run here: .*(driver|CUDA).* It can run on openvino"):
        engine.generate(Request(target=f"{llama}@cuda", prompt="Hi"))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_quantised_path_loads_and_computes_on_the_cpu_too(llama, tmp_path, precision):
    import numpy as np

    pytest.importorskip("bitsandbytes")
    backends = [open_backend(ModelFiles(Target("m", "cpu", p), llama, tmp_path, False)) for p in ("fp32", precision)]
    exact, rough = (backend.step([Feed(1, 0, [1, 40, 41])])[0] for backend in backends)
    assert backends[1].runtime.weights == precision
    assert 0.8 < np.corrcoef(exact, rough)[0, 1] < 1
