import gc
import json
import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from rollgrad import fast_paths
from rollgrad.cli.commands import app
from rollgrad.head import stats, torch_kernels
from rollgrad.models import language_model
from rollgrad.models.attention import varlen
from rollgrad.native import attention, elementwise, library, paged_attention
from rollgrad.run.gradient_check import comparison
from tests.plain import replaying, tiny
from tests.plain.pretend_cuda import pretend_cuda

CODE = """
from rollgrad.objective import needs

def reward(completions, **_):
    raise ConnectionError("the judge is down")

@needs(top_k=2, views=("raw",))
def margin(tokens):
    top = tokens.stats.top_logprobs_in["raw"]
    return (top[:, 0] - top[:, 1]) * (tokens.entropy > tokens.completion_mean(tokens.entropy))

def flat(mismatch):
    return 0 * mismatch.log_ratio

class Echo:
    def reset(self, prompt, **_):
        return prompt * 30

    def step(self, reply):
        return "so?", None, False
"""
ALL_FIVE = [
    "sampling={top_p: 0.9, temperature: 0.8}",
    "update={epochs: 2, minibatches: 2}",
    "objective.simko={alpha: 0.5}",
    "objective.correction={mode: mask, low: 0.5, high: 2.0, normalize: true}",
    "objective.anchors.start={estimator: exact, coef: 0.001}",
]
EVERY_PATH = ",".join(fast_paths.FAST_PATHS)  # with none left to try, a mismatch is quick
needs_kernels = pytest.mark.skipif(library.library() is None, reason="needs a C++ compiler")


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """Its heads are wide enough for the CPU's attention kernel."""
    return tiny.save(tmp_path_factory.mktemp("qwen3"), tiny.model("qwen3", head_dim=64, num_hidden_layers=1))


@pytest.fixture
def check(qwen3, tmp_path, monkeypatch):
    """Runs the command in a user's folder. `disable` is the value of ROLLGRAD_DISABLE."""
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CODE)
    Path("prompts.jsonl").write_text("".join(f'{{"prompt": "{text}"}}\n' for text in ("a cat", "why", "no, not so")))
    Path("mine.yaml").write_text(
        f"model: {{name: {qwen3}, dtype: float32, device: cpu, activation_checkpointing: false}}\n"
        "data: {train: prompts.jsonl}\nrewards: [mine.py:reward]\nsampling: {max_new_tokens: 6}\n"
    )

    def run(*arguments, disable="", command=("check", "--gradient")):
        fast_paths._turned_off.cache_clear()
        environment = {"ROLLGRAD_DISABLE": disable}
        return CliRunner().invoke(app, [*command, "mine.yaml", *arguments], env=environment, catch_exceptions=False)

    gc.freeze()  # each comparison starts with a collection, which would take half of these tests' time
    yield run
    gc.unfreeze()
    fast_paths._turned_off.cache_clear()


def assert_passes(done):
    assert done.exit_code == 0, done.output
    assert "Passed" in done.stdout
    assert "MISMATCH" not in done.stdout


def mismatches(done):
    """The labels of the lines that show one."""
    assert done.exit_code == 1, done.output
    return set(re.findall(r"^  (\w[^,\n]*?)(?:,.*?)? +\S+ +MISMATCH", done.stdout, re.MULTILINE))


def paths(done):
    return set(re.search("paths in use: (.*)", done.stdout)[1].split(", "))


def scale_backward(monkeypatch, function, index, factor=1.03):
    backward = function.backward

    def faulty(ctx, *gradients):
        return tuple(x * factor if i == index else x for i, x in enumerate(backward(ctx, *gradients)))

    monkeypatch.setattr(function, "backward", staticmethod(faulty))


def test_all_five_methods_pass_with_no_reward_called_and_nothing_written(check, tmp_path):
    before = set(tmp_path.rglob("*.*"))
    done = check(*ALL_FIVE, "objective.train_truncated=false")
    assert_passes(done)
    assert {"tiled_head", "packing"} <= paths(done)
    assert "in 2 micro-batches" in done.stdout
    assert re.search(r"sampler's log-probs, mean +\S+ +ok", done.stdout)
    assert not Path("runs").exists()
    assert {path for path in tmp_path.rglob("*.*") if path.suffix != ".pyc"} == before


@pytest.mark.parametrize(
    "keys",
    [
        ["algorithm=ppo", "objective={advantage: {critic: OTHER}, anchors: {a: {coef: 0.1, placement: reward}}}"],
        ["model.lora={}", "objective.anchors={a: {model: base, coef: 1}, b: {model: OTHER, estimator: exact}}"],
        ["algorithm=gspo", "objective={terms: mine.py:margin, entropy_bonus: 0.01}"],
        ["model={lora: {}, quantize: nf4, dtype: bfloat16}", "objective.anchors.start.coef=0.1"],
        ["sampling.top_k=1"],
        ["sampling.temperature=0.01"],
    ],
)
def test_other_settings_pass(check, other, keys):
    assert_passes(check(*(key.replace("OTHER", other) for key in keys)))


def test_episodes_with_long_prompts_pass(check, tmp_path):
    folder = tiny.save(tmp_path / "long", tiny.model("mistral", max_position_embeddings=512))
    environment = "environment={function: mine.py:Echo, max_turn_tokens: 3}"
    assert_passes(check(f"model.name={folder}", environment, "sampling.max_new_tokens=30", "objective.correction={}"))


@pytest.mark.parametrize(
    ("family", "packs"), [("mamba", False), ("bloom", False), ("gemma2", True), ("longrope", True)]
)
def test_other_families_pass(check, tmp_path, family, packs):
    done = check(f"model.name={tiny.save(tmp_path / family, tiny.model(family))}", "algorithm=ppo")
    assert_passes(done)
    assert ("packing" in paths(done)) == packs


def test_experts_and_candidates_that_tie_neither_fail_nor_widen_the_tolerance(check, tmp_path, monkeypatch):
    @torch.no_grad()
    def tie(weights, seed):
        for weight in weights:
            if weight.shape in ((3, 32), (tiny.VOCABULARY, 32)):  # the routers, and the LM head
                weight[1::2] = weight[:-1:2] + 1e-8 * torch.randn_like(weight[1::2])

    monkeypatch.setattr(comparison, "_perturb", tie)
    done = check(f"model.name={tiny.save(tmp_path / 'tied', tiny.model('mixtral'))}", "objective.simko={alpha: 0.5}")
    assert re.search(r"relative error +\S+ +ok \(tolerance 1.0e-03\)", done.stdout), done.output
    assert_passes(done)


def test_a_replay_is_read_from_its_file_and_equal_completions_do_not_cancel(check):
    Path("saved.jsonl").write_text(2 * (json.dumps(replaying.line([7, 8, 9], 1.0, step=2)) + "\n"))
    done = check("rollout={engine: replay, path: saved.jsonl}")
    assert_passes(done)
    assert "9 tokens of 3 completions" in done.stdout


def test_what_is_not_covered_is_said(check):
    done = check("rollout.engine=vllm", "parallel.tensor=2", "--ranks", "4")
    assert_passes(done)
    assert "Not covered: vLLM" in done.stdout
    assert "Not covered: sharding over 4 ranks" in done.stdout


def test_bfloat16_is_judged_by_its_measured_noise_and_float32_follows(check):
    done = check(*ALL_FIVE, "model.dtype=bfloat16")
    assert_passes(done)
    errors = re.findall(r"In (\w+),.*?relative error +(\S+) +ok \(tolerance (\S+)\)", done.stdout, re.DOTALL)
    (first, error, tolerance), (second, _, float32_tolerance) = errors
    assert (first, second, float32_tolerance) == ("bfloat16", "float32", "1.0e-03")
    assert 1e-3 < float(error) < float(tolerance) < 10 * float(error)


def test_on_a_gpu_all_five_methods_pass_with_a_critic_and_offloaded_anchors(check):
    with pretend_cuda():
        assert_passes(
            check(*ALL_FIVE, "algorithm=ppo", "model.device=cuda", "update.offload=true", disable="fused_layers")
        )


def test_on_a_gpu_a_fault_in_flash_attention_is_found(check, monkeypatch):
    def with_fault(query, key, value, layout, *rest):  # beyond the 40 tokens of its own check at start-up
        return attend(query, key, value + 0.5 * (value - value.detach()) * (len(query) != 40), layout, *rest)

    attend = varlen.attend
    monkeypatch.setattr(varlen, "attend", with_fault)
    with pretend_cuda():
        done = check("model={device: cuda, dtype: auto}", disable="fused_layers,tiled_head")
    assert paths(done) == {"packing", "flash_attention", "cuda_graphs"}
    assert "gradient" in mismatches(done)
    assert "The check passes without flash_attention." in done.stdout


def test_tf32_is_compared_both_on_and_off(check):
    torch.set_float32_matmul_precision("high")
    try:
        done = check()
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_passes(done)
    assert re.findall("In (.*), on", done.stdout) == ["float32 with TF32 matmuls", "float32"]


@needs_kernels
@pytest.mark.parametrize(
    ("function", "index", "keys", "cure"),
    [
        (elementwise._SwiGLU, 0, ["model.lora={}"], "fused_layers"),
        (elementwise._RMSNorm, 1, [], "fused_layers"),  # only the norms' own weights are wrong
        (attention._Attention, 1, [], "cpu_kernels"),
    ],
)
def test_a_fault_in_a_backward_kernel_fails_and_the_advice_cures_it(check, monkeypatch, function, index, keys, cure):
    scale_backward(monkeypatch, function, index)
    done = check(*keys, disable="tiled_head")
    assert mismatches(done) == {"gradient", "worst tensor"}
    advised = re.search(r"Set ROLLGRAD_DISABLE=(\S+)", done.stdout)[1]
    assert advised == f"tiled_head,{cure}"
    assert_passes(check(*keys, disable=advised))


@needs_kernels
def test_a_fault_in_one_small_tensor_is_named(check, monkeypatch):
    def with_fault(x, weight, eps):  # a tiny share of the whole gradient
        weight = weight + 5e-3 * (weight - weight.detach()) * (len(weight) == 64)
        return elementwise.rms_norm(x, weight, eps)

    monkeypatch.setattr("rollgrad.models.patches.fusion.rms_norm", with_fault)
    done = check(disable="tiled_head,packing")
    assert mismatches(done) == {"worst tensor"}
    assert re.search(r"MISMATCH.*, in model.layers.\d.self_attn.[qk]_norm.weight", done.stdout)


@pytest.mark.parametrize("setting", ["true", "auto"])
def test_a_fault_in_checkpointing_fails_and_the_advice_cures_it(check, monkeypatch, setting):
    def with_fault(forward, hidden, *inputs, **options):
        return checkpoint(forward, hidden + 0.03 * (hidden - hidden.detach()), *inputs, **options)

    checkpoint = torch.utils.checkpoint.checkpoint
    monkeypatch.setattr("rollgrad.models.patches.forwards.checkpoint", with_fault)
    done = check(f"model.activation_checkpointing={setting}", disable=EVERY_PATH)
    assert "gradient" in mismatches(done)
    assert_passes(check(re.search(r"Set (model\S+),", done.stdout)[1], disable=EVERY_PATH))


def test_a_fault_that_no_switch_avoids_is_reported_as_such_even_in_a_small_term(check, monkeypatch):
    def with_fault(total, tile, reduction, coefs):
        return add_gradient(
            total, tile, reduction, coefs._replace(a_coef=None if coefs.a_coef is None else 1.03 * coefs.a_coef)
        )

    add_gradient = torch_kernels.add_gradient
    monkeypatch.setattr(torch_kernels, "add_gradient", with_fault)
    done = check(*ALL_FIVE, disable="packing,fused_layers,cpu_kernels")
    assert "gradient" in mismatches(done)
    assert "no setting cures it" in done.stdout


def test_a_wrong_number_fails_though_the_plain_side_takes_its_value(check, monkeypatch):
    def with_fault(*arguments, **options):
        right = stats.token_stats(*arguments, **options)
        return replace(right, entropy=right.entropy + 0.01)

    monkeypatch.setattr(language_model, "token_stats", with_fault)
    done = check("objective.simko={}", disable=EVERY_PATH)
    assert mismatches(done) == {"worst per-token output"}
    assert "in the entropy" in done.stdout


@needs_kernels
def test_a_fault_in_decoding_fails_unless_the_sampler_is_rounded(check, monkeypatch):
    attend = paged_attention.attend
    monkeypatch.setattr(paged_attention, "attend", lambda *inputs, **options: 1.03 * attend(*inputs, **options))
    done = check(disable="tiled_head,fused_layers")
    assert mismatches(done) == {"sampler's log-probs"}
    assert "ROLLGRAD_DISABLE=tiled_head,fused_layers,cpu_kernels " in done.stdout
    assert "not judged, as rollout.precision=int8" in check("rollout.precision=int8").stdout


def test_a_fault_in_bfloat16_alone_is_cured_by_float32(check, monkeypatch):
    def with_fault(hidden, *arguments, **options):
        hidden = hidden + (hidden - hidden.detach()) * (hidden.dtype == torch.bfloat16)
        return stats.token_stats(hidden, *arguments, **options)

    monkeypatch.setattr(language_model, "token_stats", with_fault)
    done = check("model.dtype=bfloat16", disable=EVERY_PATH)
    assert "gradient" in mismatches(done)
    assert_passes(check(re.search(r"Set (model\S+),", done.stdout)[1]))


@pytest.mark.parametrize(("faulty_passes", "exit_code"), [(1, 0), (100, 1)])
def test_a_narrow_miss_counts_if_it_repeats(check, monkeypatch, faulty_passes, exit_code):
    def with_fault(*arguments):
        fast, gradient = fast_pass(*arguments)
        return fast, {name: next(factor) * x if "lm_head" in name else x for name, x in gradient.items()}

    fast_pass, factor = comparison.fast_pass, iter([1.002] * faulty_passes + [1])
    monkeypatch.setattr(comparison, "fast_pass", with_fault)
    done = check(disable=EVERY_PATH)
    assert "This is a second rollout" in done.stdout
    assert done.exit_code == exit_code


def test_a_gradient_of_zero_is_no_pass(check):
    done = check("objective.correction.function=mine.py:flat")
    assert done.exit_code == 1
    assert "nothing to compare" in done.stderr


@needs_kernels
@pytest.mark.parametrize("path", ["tiled_head", "packing", "fused_layers", "cpu_kernels"])
def test_each_switch_turns_its_path_off(check, monkeypatch, path):
    owner, name = {
        "tiled_head": (language_model, "skip_lm_head"),
        "packing": (language_model, "patch_attention"),
        "fused_layers": (elementwise, "call"),
        "cpu_kernels": (library, "library"),
    }[path]
    monkeypatch.setattr(owner, name, spy := mock.Mock(wraps=getattr(owner, name)))
    done = check(disable=path)
    assert_passes(done)
    assert f"ROLLGRAD_DISABLE turns off: {path}." in done.output
    assert path not in paths(done)
    assert not spy.called
    assert path in paths(check())
    assert spy.called


@pytest.mark.parametrize("command", [("check",), ("check", "--gradient"), ("train",), ("eval",)])
def test_an_unknown_switch_is_refused_before_anything_is_loaded(check, command):
    done = check("model.name=nowhere", disable="packing,trition", command=command)
    assert done.exit_code == 1
    assert "ROLLGRAD_DISABLE: there is no fast path 'trition'. Choose from: tiled_head" in done.stderr


def test_torchrun_is_refused(check, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "Start it without torchrun" in check().stderr


def test_a_models_name_cannot_steer_the_terminal(check, qwen3):
    Path("\x1b[31m").symlink_to(qwen3)
    done = check('model.name="\\e[31m"')
    assert_passes(done)
    assert "\x1b" not in done.output
    assert "\\x1b[31m" in done.stdout


def test_gpu_memory_is_a_positive_size_for_the_dry_run_alone(check):
    with mock.patch("rollgrad.preflight.dry_run.dry_run", autospec=True, return_value=[]) as dry_run:
        assert check("--gpu-memory", "1.5", command=["check"]).exit_code == 0
    assert dry_run.call_args.kwargs == {"gpu_bytes": 3 * 2**29}
    for size in ("0", "-1", "nan", "inf"):
        assert "Give a size in GB above 0" in check("--gpu-memory", size, command=["check"]).stderr
    assert "Drop one" in check("--gpu-memory", "24").stderr
