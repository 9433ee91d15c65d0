"""Checks that every rank runs, under torchrun. One launch takes long, so each holds many.

torchrun --nproc-per-node 2 -m tests.parallel.on_ranks FOLDER TENSORxCONTEXT:CHECK ...
"""

import gc
import json
import math
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import httpx2
import numpy as np
import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model

import rollgrad
from rollgrad import UserError
from rollgrad.models import saving
from rollgrad.parallel import RankGroup, init_mesh, shared_memory
from tests.plain import tiny
from tests.plain.reference import Reference
from tests.plain.replaying import SGD, distance, flat, line, make_episodes, make_lines, replaying, with_two_rewards
from tests.plain.run_folders import outcome
from tests.rollouts.test_episodes import TURNS, Chance
from tests.run.test_sft import HELD_OUT, ROWS, cross_entropy, lines_of

FILTERS = {"temperature": 0.7, "top_k": 12, "top_p": 0.9}
# Three key heads, 41 ids and 50 neurons: nothing divides evenly.
UNEVEN = {
    "vocab_size": 41,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "intermediate_size": 50,
}


class Checks:
    def __init__(self, folder, name, tensor, context):
        self.name = name
        self.folder, self.layout = folder, {"parallel": {"tensor": tensor, "context": context}}
        self.mesh = init_mesh(torch.device("cpu"), tensor, context)
        self.runs = 0

    def place(self):
        self.runs += 1
        return self.folder / "{tensor}x{context}-{}-{}".format(self.name, self.runs, **self.layout["parallel"])

    def saved(self, model):
        folder = self.place()
        return self.mesh.on_rank_zero(lambda: tiny.save(folder, model))

    def check_update(self, model, lines, keys, *, source=None, load=transformers.AutoModelForCausalLM.from_pretrained):
        """Through a folder in and a folder out, so that loading and saving are checked too."""
        source, out = source or self.saved(model), self.place()
        with replaying(source, lines, keys | self.layout) as trainer:
            metrics = [trainer.update(trainer.score(trainer.collect())) for _ in range(trainer.config.steps)]
            trainer.save(out)
        if self.mesh.is_rank_zero:
            reference, trained = Reference(model, keys).train(lines), load(out)
            assert distance(model, trained, reference.model) < 1e-4, distance(model, trained, reference.model)
            for got, expected in zip(metrics, reference.metrics, strict=True):
                expected = {name: value for name, value in expected.items() if not name.startswith("first_")}
                assert {name: got[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=2e-5)
            assert trained.config.tie_word_embeddings == (
                trained.lm_head.weight is trained.get_input_embeddings().weight
            )
        timeless = [
            {name: x for name, x in row.items() if "time/" not in name and "second" not in name} for row in metrics
        ]
        assert all(theirs == timeless for theirs in self.mesh.world.all_gather_object(timeless))

    def all_five(self):
        model, other = tiny.model("llama", **UNEVEN), self.saved(tiny.model("gemma2", seed=5, **UNEVEN))
        objective = {
            "simko": {"alpha": 0.2, "top1_penalty": 1.5},
            "anchors": {"base": {"model": other, "estimator": "exact", "coef": 0.3}, "start": {"coef": 0.3}},
            "correction": {"level": "geometric", "mode": "mask", "low": 0.8, "high": 1.3, "normalize": True},
        }
        update = SGD | {"epochs": 2, "minibatches": 2, "micro_batch_tokens": 16}
        lines = make_lines(model, sampling=FILTERS)
        for own in lines[::2]:
            del own["support"]
        self.check_update(model, lines, {"sampling": FILTERS, "objective": objective, "update": update})

    def dppo_gdpo_maxrl_and_padded_teachers(self):
        model = tiny.model("llama", **UNEVEN)
        lines = [line for line in with_two_rewards(make_lines(model)) if max(line["completion_ids"]) < 38]
        teachers = {size: self.saved(tiny.model("qwen2", seed=3, **UNEVEN | {"vocab_size": size})) for size in (38, 50)}
        anchors = {f"of_{size}": {"model": x, "estimator": "exact", "coef": 1} for size, x in teachers.items()}
        dppo = {"surrogate": "dppo", "clip_low": 0.01, "clip_high": 0.01, "advantage": {"per_reward": True}}
        for objective in (dppo, {"advantage": {"scale": "mean"}, "anchors": anchors}):
            self.check_update(model, lines, {"objective": objective, "update": SGD | {"epochs": 2}})

    def sft_stops_early_resumes_and_exports_its_best_step(self):
        model, stops = tiny.model("llama", **UNEVEN), []
        keys = tiny.run_keys(self.saved(model), self.place()) | self.layout | {"algorithm": "sft", "rewards": []}
        keys |= {"data": {"train": {"a": ROWS[:2], "b": ROWS[2:]}, "eval": HELD_OUT}, "rollout": {"prompts": 4}}
        keys |= {"update": SGD, "steps": 9, "eval.every": 1, "checkpoint.best": "loss"}
        keys["callbacks"] = lambda metrics: (
            stops.append(metrics["step"]) or (metrics["step"], self.mesh.world.rank) == (3, 1)
        )
        whole = rollgrad.train(keys, out=self.place(), progress=False)
        rollgrad.train(keys, steps=1, progress=False)
        resumed = rollgrad.train(keys, progress=False)
        assert stops == [1, 2, 3] * 2 and outcome(resumed.out) == outcome(whole.out)
        best = whole.evaluations[whole.best_step]["loss"]
        assert rollgrad.evaluate(keys, step="best")["loss"] == pytest.approx(best, rel=1e-6)
        assert rollgrad.export(whole.out, served := self.place(), step=2)["step"] == 2
        if self.mesh.is_rank_zero:
            reference = Reference(model, {"objective": {"surrogate": "sft"}, "update": SGD}).train(lines_of(ROWS, 2))
            assert distance(model, transformers.AutoModelForCausalLM.from_pretrained(served), reference.model) < 1e-4
            assert whole.evaluations[2]["loss"] == pytest.approx(cross_entropy(reference.model, HELD_OUT), rel=1e-5)

    def a_rank_with_no_trained_token(self):
        model, keys = tiny.model("llama", **UNEVEN), {"update": SGD | {"epochs": 2, "max_grad_norm": 0.5}}
        alone = [line([7], 1.0, prompt_ids=[5]), line([8] * 8, 0.0, finish="length")]
        lopsided = [line([7 + n] * 8, n / 2, step=2) for n in range(3)] + [line([2], 3.0, step=2, prompt_ids=[6])]
        self.check_update(model, alone + lopsided, keys | {"objective": {"train_truncated": False, "simko": {}}})

    def ppo_gspo_and_other_families(self):
        gae = {"baseline": "gae", "value_coef": 0.5}
        critic = {"advantage": gae | {"critic": self.saved(tiny.model("qwen2"))}}
        for family, objective in (
            ("qwen3", {"advantage": gae, "ratio": "sequence"}),
            ("phi", critic),
            ("gpt_oss", {}),
            ("mixtral", {}),
            ("gpt2", {}),
            ("gemma4", {}),
        ):
            model = tiny.model(family)
            keys = {"objective": objective, "update": SGD | {"epochs": 2}, "model": {"activation_checkpointing": True}}
            # Gemma 4 does not scale its attention scores, so each update magnifies rounding, even on one rank.
            self.check_update(model, make_lines(model, steps=1 if family == "gemma4" else 2), keys)

    def lora(self):
        base = transformers.AutoModelForCausalLM.from_pretrained(self.saved(tiny.model("qwen2", **UNEVEN)))
        torch.manual_seed(0)
        targets = ["q_proj", "v_proj", "o_proj", "down_proj", "lm_head"]
        model = get_peft_model(
            base, LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
        )
        source = self.place()
        self.mesh.on_rank_zero(lambda: model.save_pretrained(source, save_embedding_layers=False))
        anchors = {"start": {"coef": 0.3}, "base": {"model": "base", "coef": 0.3, "estimator": "exact"}}
        keys = {"objective": {"anchors": anchors}, "update": SGD | {"epochs": 2, "lr": 0.02}}
        self.check_update(
            model, make_lines(model), keys, source=str(source), load=AutoPeftModelForCausalLM.from_pretrained
        )

    def a_16_bit_base_stays_so_and_gives_the_reference_update(self):
        folder, source = self.saved(tiny.model("qwen2", **UNEVEN).bfloat16()), self.place()
        model = tiny.adapted(folder, dtype=torch.float32, target_modules="all-linear")
        self.mesh.on_rank_zero(lambda: model.save_pretrained(source))
        anchors = {"start": {"coef": 0.3}, "base": {"model": "base", "coef": 0.3, "estimator": "exact"}}
        keys = {"objective": {"anchors": anchors}, "update": SGD | {"epochs": 2, "lr": 0.02}}
        load = partial(AutoPeftModelForCausalLM.from_pretrained, dtype=torch.float32)
        self.check_update(model, make_lines(model), keys, source=str(source), load=load)
        with replaying(str(source), make_lines(model), self.layout) as trainer:
            assert {w.dtype for w in trainer.model.parameters() if not w.requires_grad} == {torch.bfloat16}

    def a_4_bit_base_gives_its_dequantized_twins_update(self):
        folder, source = self.saved(tiny.model("qwen2", **UNEVEN).bfloat16()), self.place()
        twin = tiny.adapted(folder, dtype=torch.float32, target_modules="all-linear")
        self.mesh.on_rank_zero(lambda: twin.save_pretrained(source))
        keys = {"objective": {"anchors": {"start": {"coef": 0.3}}}, "update": SGD | {"epochs": 2, "lr": 0.02}}

        def load(adapter):
            return tiny.round_to_nf4(AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32))

        lines, keys = make_lines(tiny.round_to_nf4(twin)), keys | {"model": {"quantize": "nf4"}}
        if self.mesh.tensor.size == 1:
            self.check_update(twin, lines, keys, source=str(source), load=load)
        else:
            with pytest.raises(UserError, match=r"Set parallel\.tensor=1"):
                replaying(str(source), lines, keys | self.layout)

    def bfloat16_arithmetic_gathers_in_bfloat16_and_reduces_in_float32(self):
        model, out, gathered = tiny.model("llama", **UNEVEN), self.place(), set()
        lines, keys = make_lines(model), {"update": SGD, "model": {"dtype": "bfloat16"}}
        with replaying(self.saved(model), lines, keys | self.layout) as trainer:
            mlp = trainer.model.model.layers[0].mlp
            mlp.register_forward_pre_hook(lambda module, _: gathered.add(module.down_proj.weight.dtype))
            trainer.update(trainer.score(trainer.collect()))
            trainer.save(out)
        assert gathered == {torch.bfloat16 if self.mesh.fsdp.size > 1 else torch.float32}
        if self.mesh.is_rank_zero:
            trained = transformers.AutoModelForCausalLM.from_pretrained(out)
            assert distance(model, trained, Reference(model, {"update": SGD}).train(lines).model) < 0.1

    def a_saved_model_has_its_checkpoints_tensors_files_and_modes(self):
        for family in ("mixtral", "gpt_neox"):
            source, out = Path(self.saved(tiny.model(family))), self.place()
            self.mesh.on_rank_zero(partial((source / "preprocessor_config.json").write_text, "{}"))
            with replaying(str(source), [line([2], 1.0)], self.layout) as trainer:
                trainer.save(out)
            if self.mesh.is_rank_zero:
                torch.testing.assert_close(tiny.stored_tensors(out), tiny.stored_tensors(source), rtol=0, atol=0)
                assert (out / "config.json").read_text() == (source / "config.json").read_text()
                assert (out / "preprocessor_config.json").exists()
                assert len({file.stat().st_mode for file in out.iterdir()}) == 1

    def an_adapters_own_embeddings_are_saved_unrounded(self):
        folder = self.saved(tiny.model("qwen2", **UNEVEN).bfloat16())
        model = tiny.adapted(folder, change=tiny.change_embeddings, dtype=torch.float32)
        source, out = self.place(), self.place()
        self.mesh.on_rank_zero(lambda: model.save_pretrained(source, save_embedding_layers=True))
        with replaying(str(source), [line([2], 1.0)], self.layout) as trainer:
            trainer.save(out)
        if self.mesh.is_rank_zero:
            torch.testing.assert_close(tiny.stored_tensors(out), tiny.stored_tensors(source), rtol=0, atol=0)

    def a_loaded_model_is_not_sharded_by_evaluation(self):
        model, keys = tiny.model("llama", **UNEVEN), tiny.run_keys(str(self.folder / "model"), self.place())
        before, keys = flat(model), keys | self.layout | {"data.eval": keys["data"], "eval.samples": 1}
        assert rollgrad.evaluate(keys, **{"model.name": model}, tokenizer=tiny.tokenizer()) == rollgrad.evaluate(keys)
        assert torch.equal(flat(model), before)

    def each_rank_holds_its_share(self):
        model = tiny.model("llama", num_key_value_heads=4, hidden_size=96, intermediate_size=192, vocab_size=48)
        source, lines, before = self.saved(model), make_lines(model), live_storages()
        with replaying(source, lines, {"objective.anchors.start": {}} | self.layout) as trainer:
            live = sum(storage.nbytes() for storage in live_storages() - before) / 4
            assert live == pytest.approx(4 * len(flat(model)) / self.mesh.world.size, rel=0.1)
            trainer.update(trainer.score(trainer.collect()))
            tensors = trainer.state().tensors
        for kind, copies in (("weights", 1), ("initial", 1), ("optimizer", 2)):
            held = sum(shard.local.untyped_storage().nbytes() for shard in tensors[kind].values()) / 4
            assert held == pytest.approx(copies * len(flat(model)) / self.mesh.world.size, rel=0.03), kind

    def an_infinite_gradient_on_one_rank_skips_the_step_on_all(self):
        model, last = tiny.model("llama"), self.mesh.world.rank == self.mesh.world.size - 1
        keys = {"objective.terms": [lambda tokens: tokens.logprob * (math.inf if last else 1)]} | self.layout
        with replaying(self.saved(model), make_lines(model), keys) as trainer:
            assert trainer.update(trainer.score(trainer.collect()))["update/skipped"] == 1
            assert not any(shard.local.any() for shard in trainer.state().tensors["optimizer"].values())

    def samples_are_those_of_one_process(self):
        for name, sampling in json.loads((self.folder / "samples.json").read_text()).items():
            keys = tiny.run_keys(str(self.folder / "model"), self.place()) | self.layout
            with rollgrad.Trainer(
                keys, sampling=sampling["keys"], **{"data.eval": keys["data"], "eval.sampling.temperature": 0}
            ) as trainer:
                assert json.loads(json.dumps(samples(trainer))) == sampling["samples"], name

    def turns_are_sampled_by_all_ranks_and_played_by_the_first(self):
        keys = tiny.run_keys(str(self.folder / "model"), self.place()) | self.layout | TURNS
        with mock.patch.object(Chance, "reset", autospec=True, side_effect=Chance.reset) as reset:
            (metrics,) = rollgrad.train(keys, environment=Chance, steps=1, progress=False).metrics
        assert reset.call_count == 12 * self.mesh.is_rank_zero
        assert metrics["completion/mean_turns"] > 2 and metrics["mismatch/mean_abs"] < 1e-5

    def branches_give_the_reference_update(self):
        objective = {"aggregate": "sequence_mean", "anchors": {"start": {"coef": 0.3}}}
        keys = {"objective": objective, "update": SGD | {"epochs": 2, "micro_batch_tokens": 16}}
        self.check_update(tiny.model("llama", **UNEVEN), make_episodes(), keys)

    def an_agent_on_the_first_rank_is_answered_by_all(self):
        def asks_twice(base_url, api_key, prompt):
            played.append(prompt)
            with httpx2.Client(
                base_url=base_url, headers={"authorization": f"Bearer {api_key}"}, verify=False
            ) as client:
                body = {"messages": [{"role": "user", "content": prompt}]}
                return sum(client.post("chat/completions", json=body).json()["usage"]["total_tokens"] for _ in range(2))

        keys, played = tiny.run_keys(str(self.folder / "model"), self.place()) | self.layout, []
        (metrics,) = rollgrad.train(
            keys, rewards=[], environment={"agent": asks_twice}, steps=1, progress=False
        ).metrics
        assert len(played) == 12 * self.mesh.is_rank_zero
        assert metrics["completion/mean_branches"] == 2 and metrics["mismatch/mean_abs"] < 1e-5

    def all_ranks_evaluate_in_the_chunks_that_rank_0s_rewards_need(self):
        keys = tiny.run_keys(str(self.folder / "model"), self.place()) | self.layout | TURNS
        keys |= {"rewards": [lambda environments: [each.turns for each in environments]], "data.eval": ["a", "b", "c"]}
        environment = {"function": Chance, "concurrency": 1, "max_turns": 1}
        assert rollgrad.evaluate(keys, environment=environment, **{"eval.samples": 1})["successes"] == [0, 3]

    def objects_arrive_whole_and_a_machine_holds_their_arrays_once(self):
        world, last = self.mesh.world, self.mesh.world.size - 1

        def value(rank):
            torch.manual_seed(rank)
            sizes = [3000, *torch.randint(400, (20 * (rank != 1),)).tolist()]
            tensors = [torch.randn(size, 2).bfloat16().T for size in sizes] + [torch.tensor(rank), torch.zeros(3, 0)]
            return [np.arange(rank, 999), np.zeros(0), torch.arange(9)[::2][1:2], *tensors]

        apart = mock.patch("socket.gethostname", return_value="another") if world.rank == last else nullcontext()
        no_folder = mock.patch.object(shared_memory, "_folder", return_value=self.folder / "missing")
        full = mock.patch("os.pwrite", side_effect=OSError(28, "No space left on device"))
        failures = [(patch if world.rank == last else nullcontext(), 0) for patch in (no_folder, full)]
        unmappable = mock.patch("torch.from_file", side_effect=RuntimeError)
        for setting, files in [(nullcontext(), 1), (apart, 2), (unmappable, 0), *failures]:
            with setting, mock.patch.object(shared_memory, "_CHUNK_BYTES", 2048):
                gathered, sent = world.all_gather_object(value(world.rank)), self.mesh.on_rank_zero(lambda: value(0))
            torch.testing.assert_close([sent, *gathered], [value(0), *map(value, range(world.size))], rtol=0, atol=0)
            for tensor in (sent[3], gathered[last][3]):
                assert len(set(world.all_gather_object(shared_file(tensor))) - {None}) == files
            gathered[0][0] += 1
            self.mesh.barrier()
            assert gathered[0][0][0] == 1  # a write stays on its rank

    def a_rollouts_supports_and_old_logprobs_are_shared(self):
        keys = tiny.run_keys(str(self.folder / "model"), self.place()) | self.layout | {"sampling.top_p": 0.9}
        with rollgrad.Trainer(keys, **{"rollout.group_size": 32}) as trainer:
            trainer.update(batch := trainer.score(trainer.collect()))
            tensors = [t.support.words for t in batch.trajectories]
            tensors += [trainer._learner.old_policy(batch).entropy] * (self.mesh.data.size == self.mesh.world.size)
        files = [shared_file(tensor) for tensor in tensors]
        assert all(files) and self.mesh.world.all_gather_object(files) == [files] * self.mesh.world.size

    def the_heads_traffic_does_not_grow_with_the_vocabulary(self):
        def traffic(vocabulary):
            model, sent = tiny.model("llama", vocab_size=vocabulary), []
            keys = tiny.run_keys(self.saved(model), self.place()) | self.layout
            keys |= {"sampling": {"top_p": 0.9, "max_new_tokens": 1}, "rewards": [lambda prompts, **_: list(range(12))]}
            keys |= {"objective": {"simko": {}, "anchors": {"a": {"estimator": "exact", "coef": 1}}}}

            def counted(method):
                return lambda group, tensor: (
                    sent.append(tensor.numel() * (group is self.mesh.tensor)) or method(group, tensor)
                )

            with (
                rollgrad.Trainer(keys) as trainer,
                mock.patch.multiple(
                    RankGroup, all_reduce_=counted(RankGroup.all_reduce_), all_gather=counted(RankGroup.all_gather)
                ),
            ):
                trainer.update(trainer.score(trainer.collect()))
            return sum(sent)

        assert 0 < traffic(40) == traffic(5000)

    def the_advice_on_a_layout_works(self):
        model, lines = tiny.model("qwen2"), [line([2], 1.0)]
        tensor, context = self.layout["parallel"].values()
        cases = [
            (self.mesh.fsdp.size > 1, ["lm_head"], "Add one to model.lora.targets", ["lm_head", "q_proj"]),
            (tensor > 1, ["embed_tokens", "q_proj"], "Take them out of its targets", ["q_proj"]),
        ]
        for _, targets, advice, cured in (case for case in cases if case[0]):
            with pytest.raises(UserError, match=advice):
                replaying(model, lines, {"model": {"lora": {"targets": targets}}} | self.layout)
            replaying(model, lines, {"model": {"lora": {"targets": cured}}} | self.layout).close()
        for applies, refused in (
            (tensor > 1, tiny.model("llama", num_key_value_heads=1)),
            (context > 1, tiny.model("bloom")),
        ):
            if applies:
                with pytest.raises(UserError, match=r"Lower it|Set it to 1"):
                    replaying(refused, lines, self.layout)
                replaying(refused, lines, {}).close()

    def more_tensor_ranks_than_key_value_heads_are_refused(self):
        with pytest.raises(UserError, match="more than the model's 1 key-value heads"):
            replaying(tiny.model("llama", num_key_value_heads=1), [line([2], 1.0)], self.layout)

    def context_ranks_without_the_fast_path_are_refused(self):
        with pytest.raises(UserError, match="needs the fast path"):
            replaying(tiny.model("bloom"), [line([2], 1.0)], self.layout)

    def a_run_of_one_process_goes_on_here_and_is_left_for_it_again(self):
        out = self.folder / "resumed-{tensor}x{context}".format(**self.layout["parallel"])
        rollgrad.train(resumable(self.folder, out) | self.layout, steps=4, progress=False)


def live_storages():
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}


def shared_file(tensor):
    """The name of the unlinked file that a tensor is mapped from, or None."""
    for mapping in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(address, 16) for address in mapping.split()[0].split("-"))
        if low <= tensor.data_ptr() < high and mapping.endswith("(deleted)"):
            return mapping.split()[-2]
    return None


def samples(trainer):
    trajectories = trainer.collect().trajectories
    supports = [t.support and [t.support.ids(n).tolist() for n in range(len(t.support))] for t in trajectories]
    return [[t.completion_ids for t in trajectories], supports, trainer.evaluate()]


def resumable(folder, out):
    keys = tiny.run_keys(str(folder / "model"), out)
    return keys | {
        "objective.anchors.start.coef": 0.1,
        "algorithm": "ppo",
        "update.lr": 1e-3,
        "rollout.max_staleness": 1,
    }


def main():
    torch.set_num_threads(1)
    saving._FILE_BYTES = 60_000  # so that the larger models here are saved in several files
    shared_memory._INLINE_BYTES = 1000  # so that rollouts and buffers here go through shared memory
    folder = Path(sys.argv[1])
    for check in sys.argv[2:]:
        layout, name = check.split(":")
        checks = Checks(folder, name, *map(int, layout.split("x")))
        getattr(checks, name)()
        checks.mesh.barrier()
        if checks.mesh.is_rank_zero:
            print(f"passed {check}", flush=True)
        checks.mesh.barrier()  # or a rank that fails at the start of the next check could get this one blamed


def checks_for(layout):
    tensor, context = map(int, layout.split("x"))
    is_linux = sys.platform == "linux"
    applies = {
        "objects_arrive_whole_and_a_machine_holds_their_arrays_once": is_linux and tensor == context == 1,
        "a_rollouts_supports_and_old_logprobs_are_shared": is_linux and tensor == context == 1,
        "the_heads_traffic_does_not_grow_with_the_vocabulary": tensor > 1,
        "more_tensor_ranks_than_key_value_heads_are_refused": tensor > 1,
        "context_ranks_without_the_fast_path_are_refused": context > 1,
    } | dict.fromkeys(["place", "saved", "check_update"], False)
    return [f"{layout}:{name}" for name in vars(Checks) if applies.get(name, not name.startswith("_"))]


if __name__ == "__main__":
    main()
