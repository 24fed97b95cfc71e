"""These fail when a pin moves under what we take from a library's private parts."""

import logging
import re
import sys
from importlib import import_module

import numpy as np
import openvino
import pytest
import torch

from tests.support import ROOT, tiny
from tokenpace import Request, Settings, Target
from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.openvino import model as opening
from tokenpace.engine.backends.openvino import private as openvino_private
from tokenpace.engine.backends.provider import ModelFiles
from tokenpace.engine.backends.pytorch import private as torch_private
from tokenpace.engine.backends.pytorch.weights import load_weights


def test_no_other_file_reaches_in():
    reach = re.compile(r"\b(openvino|ov|torch|transformers)(\.\w+)*\._[a-z]|\b(model|config)(\._|, \"_)[a-z]")
    files = {
        path.name for path in (ROOT / "engine/backends").glob("[op]*/*.py") if reach.search(path.read_text("utf-8"))
    }
    assert files == {"private.py"}


def test_openvinos_paged_attention_is_as_it_was(converted):
    assert openvino.__version__.startswith(openvino_private.CHECKED_VERSION), "read private.py against this version"
    model = openvino.Core().read_model(converted("fp32") / "openvino_model.xml")
    layers = openvino_private.to_paged_attention(model)
    assert sorted(map(openvino_private.layer_of, layers)) == [0, 1]
    ports = [port for port in model.inputs if not openvino_private.is_cache(port.get_any_name())]
    assert {name for port in ports for name in port.get_names() & openvino_private.PAGED_INPUTS} == (
        openvino_private.PAGED_INPUTS
    )


def test_without_it_only_paging_is_lost(shared_engine, llama, monkeypatch, caplog):
    settings = Settings(temperature=0, max_tokens=8)
    request = Request(target=f"{llama}@openvino/fp32", prompt="Hello", raw=True, settings=settings)
    shared_engine.models.unload()
    monkeypatch.setitem(sys.modules, "openvino._offline_transformations", None)
    with caplog.at_level(logging.INFO, "tokenpace"):
        run = shared_engine.generate(request)
    shared_engine.models.unload()
    assert (run.token_ids, run.runtime.details["paged"]) == (tiny.reference_ids(llama, "Hello", 8)[1], False)
    assert "without paged attention" in run.warnings[0]
    assert "is not paged" in caplog.text
    assert "Traceback" in caplog.text


def test_the_int8_cache_of_arm_rewinds_without_a_trace(converted, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "is_arm", lambda: True)
    backend = opening.open_backend(
        ModelFiles(Target("m", "openvino", "fp16"), converted("fp16"), tmp_path / "c", False)
    )
    assert (backend.runtime.kv_cache, backend.rewinds, backend.warnings) == ("int8", True, ())
    backend.step([Feed(1, 0, range(5, 45))])
    expected = backend.step([Feed(1, 40, [7])]).copy()
    backend.step([Feed(1, 40, [99, 199, 299])])
    backend.copy(1, 2, 40)
    for slot in (1, 2):
        np.testing.assert_array_equal(backend.step([Feed(slot, 40, [7])]), expected)


def test_torchs_and_transformers_parts_are_there(llama, tmp_path):
    model = load_weights(llama, False)
    assert torch_private.attention_of(model.config) == "sdpa"
    assert torch_private.takes_other_attention(model)
    assert torch_private.compiles_whole(model)
    rows, weight = torch.randn(2, 8), torch.randn(4, 8)
    torch_private.mark_pool(weight)
    assert weight._dynamo_static_input_type == "unguarded"
    assert import_module("transformers.integrations.hub_kernels").get_kernel.__code__.co_names.count("get_kernel_hub")
    if torch.backends.mkldnn.is_available():
        assert torch_private.has_onednn_linear()
        torch.testing.assert_close(torch_private.onednn_linear(rows, weight, None), rows @ weight.T)
    pytest.importorskip("bitsandbytes")
    assert import_module(torch_private.INT8_LOGGER)
