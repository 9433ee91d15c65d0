"""Each cure that a message about devices, ranks or memory names is followed, and works."""

import os
import re
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch

import rollgrad
from rollgrad import UserError
from rollgrad.engines.builtin.kv_cache import KVCache
from rollgrad.hardware import choose_device
from rollgrad.parallel import init_mesh, shared_memory
from tests.plain import tiny
from tests.plain.forked_ranks import on_two_ranks
from tests.plain.replaying import line, replay

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore::UserWarning")
TENSOR, CONTEXT = {"parallel": {"tensor": 2}}, {"parallel": {"context": 2}}
LINES = [line([7 + n, 2], n) for n in (0, 1)]


def lora(*targets):
    return {"model": {"lora": {"rank": 1, "targets": targets}}}


def with_odd_logits(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.sin())
    return model


def with_a_wrong_plan(model):
    model.config.base_model_tp_plan = {"layers.*.mlp.up_proj": "colwise", "layers.*.mlp.down_proj": "rowwise"}
    return model


def test_a_layout_that_is_refused_trains_once_it_is_cured(tmp_path):
    one_head = tiny.model("llama", num_attention_heads=1, num_key_value_heads=1)
    untied = tiny.model("qwen2")
    cases = [
        (untied, lora("lm_head"), "Add one to model.lora.targets", lora("lm_head", "q_proj")),
        (untied, lora("embed_tokens", "q_proj") | TENSOR, "Take them out of its targets", lora("q_proj") | TENSOR),
        (with_odd_logits(tiny.model("qwen2")), TENSOR, "takes the plain one. Set it to 1", {}),
        (with_a_wrong_plan(tiny.model("qwen2")), TENSOR, "). Set it to 1", {}),
        (tiny.model("bloom"), CONTEXT, "takes a plain one. Set it to 1", {}),
        (one_head, CONTEXT, "heads of model.name. Lower one", {}),
        (one_head, TENSOR, "key-value heads. Lower it", {}),
    ]
    no_layers = mock.patch("rollgrad.models.LanguageModel.layers", [])
    replay(untied, LINES, lora("q_proj"))  # it imports what each rank would

    def work():
        for model, mistake, advice, cure in cases:
            with pytest.raises(UserError, match=re.escape(advice)):
                replay(model, LINES, mistake)
            assert replay(model, LINES, cure)[1][0]["grad_norm"] > 0
        with no_layers, pytest.raises(UserError, match="Use one rank"):
            replay(untied, LINES, {})

    on_two_ranks(work, tmp_path)
    with no_layers:
        assert replay(untied, LINES, {})[1][0]["grad_norm"] > 0


def test_ranks_that_cannot_share_memory_can_with_a_larger_ram_disk_or_another_tmpdir(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shared_memory, "_RAM_FOLDER", tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))

    def work():
        world = init_mesh(torch.device("cpu"), 1, 1).world

        def warnings(free):
            caplog.clear()
            shared_memory._warn_once.cache_clear()
            with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=free)):
                for _ in range(2):
                    assert world.all_gather_object(np.full(2**17, world.rank))[1].sum() == 2**17
            return caplog.text.count(f"Enlarge {tmp_path}, or set TMPDIR")

        assert warnings(free=2**26) == (world.rank == 0)
        assert warnings(free=2**31) == 0
        tempfile.tempdir, os.environ["TMPDIR"] = None, str(tmp_path)
        assert warnings(free=2**26) == 0

    on_two_ranks(work, tmp_path)


def test_a_device_that_is_missing_is_cured_by_the_cpu_or_by_fewer_ranks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="Use cpu"):
        choose_device("cuda")
    assert choose_device("cpu").type == "cpu"
    one_gpu = {"is_available": lambda: True, "device_count": lambda: 1, "current_device": int, "set_device": int}
    with mock.patch.multiple(torch.cuda, **one_gpu):
        monkeypatch.setenv("LOCAL_RANK", "1")
        with pytest.raises(UserError, match=r"Lower --nproc-per-node, or set model\.device=cpu"):
            choose_device("auto")
        assert choose_device("cpu").type == "cpu"
        monkeypatch.setenv("LOCAL_RANK", "0")
        assert choose_device("auto").type == "cuda"


def test_sampling_that_runs_out_of_memory_goes_on_with_shorter_completions(keys):
    def within_two_pages(cache, pages):
        if pages > 2:
            raise torch.OutOfMemoryError
        resize(cache, pages)

    resize, keys = KVCache.resize, keys | {"sampling": {"max_new_tokens": 40}}
    rollgrad.train(keys, steps=1)
    with mock.patch.object(KVCache, "resize", within_two_pages):
        with pytest.raises(UserError, match=r"Use a lower sampling\.max_new_tokens"):
            rollgrad.train(keys)
        assert len(rollgrad.train(keys, **{"sampling.max_new_tokens": 4}).metrics) == 2
