"""Time and memory per token of the work between the engine and the loss, at one and ten times the size. Linux only.

Each stage runs without a model, in a forked process on one thread. Its time is CPU time, and its memory is how far the
peak resident size rises above what its input takes. The small size is 4 prompts x 16 x 1,000 tokens, and the large one
20 x 16 x 2,000. Supports are over 151,936 ids: `top-k` keeps 20, and `flat` keeps 90% and has 1/40 of the tokens.

`stop` is a tiny model's sampling time with four stop strings against none. `resume` is the peak resident size of a
process that resumes a run against one that trains without checkpoints, with flat supports and a rollout in flight.
"""

import gc
import logging
import multiprocessing
import os
import re
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import rollgrad
from benchmarks.isolation import QUIET, isolated
from rollgrad.config.objective import ViewsConfig
from rollgrad.data.detokenizer import Detokenizer
from rollgrad.engines import SamplingParams
from rollgrad.engines.replay import Replay
from rollgrad.engines.stop_strings import TokenTexts
from rollgrad.hardware import release_freed_memory, reuse_freed_memory
from rollgrad.head.sampling import Sampler
from rollgrad.learner.batch import Batch, OldPolicy
from rollgrad.learner.buffer import MicroBatch, TokenBuffer
from rollgrad.learner.metrics import old_policy_metrics
from rollgrad.learner.micro_batches import TokenBudget, micro_batches_by_rank
from rollgrad.parallel import Mesh, init_mesh
from rollgrad.records import Rollout, Support, SupportBuilder, Trajectory, append_supports, pack
from rollgrad.records.rollouts_file import format_rollout
from rollgrad.records.support import pack_bits
from rollgrad.storage.checkpoints import Checkpoint, Checkpoints

VOCABULARY, GROUP_SIZE, PROMPT_TOKENS, RANKS = 151_936, 16, 200, 4
STOPS = ("</answer>", "\n\nUser:", "Observation:", "<|end|>")
TEXT = Path(__file__).parents[1] / "README.md"
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Workload:
    prompts: int
    length: int  # of each completion
    flat: bool
    folder: Path

    @property
    def tokens(self) -> int:
        return self.prompts * GROUP_SIZE * self.length

    def bitmap(self, rows: int) -> torch.Tensor:
        rng, kept = np.random.default_rng(0), np.zeros((16, VOCABULARY), bool)
        for row in kept:
            row[rng.choice(VOCABULARY, VOCABULARY * 9 // 10 if self.flat else 20, replace=False)] = True
        return pack_bits(torch.from_numpy(kept))[torch.arange(rows) % len(kept)]

    def rollout(self, groups: range | None = None) -> Rollout:
        rng, trajectories = np.random.default_rng(0), []
        support = Support.from_bitmap(self.bitmap(self.length))
        for group in groups or range(self.prompts):
            prompt = tuple(rng.integers(VOCABULARY, size=PROMPT_TOKENS).tolist())
            for _ in range(GROUP_SIZE):
                ids, logprobs = rng.integers(VOCABULARY, size=self.length, dtype=np.int32), -rng.random(self.length)
                own = Support.concat([support, Support.unrestricted(0)])
                trajectories.append(Trajectory(group, prompt, ids, rng.random(), "stop", logprobs, own))
        return Rollout(1, tuple(trajectories))


@dataclass
class Meter:
    seconds: float = 0.0
    bytes: int = 0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        gc.collect()
        release_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = _status("VmRSS"), time.process_time()
        yield
        self.seconds, self.bytes = time.process_time() - start, _status("VmHWM") - before


def stop_strings(workload: Workload, meter: Meter) -> None:
    made = tokenizer()
    text, decode = made.encode(TEXT.read_text())[: workload.length], Detokenizer(made).continuation
    params = SamplingParams(Sampler(), frozenset(), STOPS, decode, TokenTexts(decode))
    with meter.measuring():
        for _ in range(workload.prompts * GROUP_SIZE):
            ids = []
            for token in text:
                ids.append(token)
                params.stops(ids)


def record_supports(workload: Workload, meter: Meter) -> None:
    bitmap = workload.bitmap(workload.prompts * GROUP_SIZE)
    with meter.measuring():
        builders = [SupportBuilder() for _ in bitmap]
        for _ in range(workload.length):
            append_supports(builders, bitmap)
        [builder.build() for builder in builders]


def write_file(workload: Workload, meter: Meter) -> None:
    rollout = workload.rollout()
    with meter.measuring(), (workload.folder / "rollouts.jsonl").open("w") as file:
        file.writelines(f"{line}\n" for line in format_rollout(rollout))


def replay_file(workload: Workload, meter: Meter) -> None:
    """Checks the file that `write_file` has left, and reads its step."""
    with meter.measuring():
        Replay(workload.folder / "rollouts.jsonl").rollout(1)


def save_checkpoint(workload: Workload, meter: Meter) -> None:
    rollout = workload.rollout()
    with meter.measuring():
        Checkpoints(workload.folder / "checkpoints", Mesh()).save(Checkpoint(0, {}, {}, [rollout]), keep=1)


def load_checkpoint(workload: Workload, meter: Meter) -> None:
    with meter.measuring():
        Checkpoints(workload.folder / "checkpoints", Mesh()).load(0).read_rollout(1)


def learner(workload: Workload, meter: Meter) -> None:
    rollout = workload.rollout()
    with meter.measuring():
        batch, old = _learner_pass(rollout, Mesh())
        old_policy_metrics(batch, old, [], ViewsConfig(), None)


def ranks(workload: Workload, meter: Meter) -> None:
    """Ranks exchange their trajectories and make a pass. The memory is what the last holds privately at the end."""

    def rank(number: int) -> tuple[float, int]:
        os.environ |= {"WORLD_SIZE": str(RANKS), "RANK": str(number), "GLOO_SOCKET_IFNAME": "lo"}
        store = f"file://{workload.folder}/store"
        torch.distributed.init_process_group("gloo", store, rank=number, world_size=RANKS)
        mesh = init_mesh(CPU, 1, 1)
        _learner_pass(replace(workload, length=4).rollout(), mesh)  # gloo's first buffers
        release_freed_memory()
        before, own = _status("RssAnon"), workload.rollout(mesh.fsdp.share(workload.prompts)).trajectories
        start = time.process_time()
        own = tuple(t for part in mesh.fsdp.all_gather_object(own) for t in part)
        held = _learner_pass(Rollout(1, own), mesh)  # noqa: F841
        seconds = time.process_time() - start
        release_freed_memory()
        return seconds, _status("RssAnon") - before

    meter.seconds, meter.bytes = _forked(*(partial(rank, number) for number in range(RANKS)))[-1]


def _learner_pass(rollout: Rollout, mesh: Mesh) -> tuple[Batch, OldPolicy]:
    """All that the learner does with a rollout's data for one pass of the policy, in micro-batches of 4,096 tokens."""
    batch, group = Batch.of(rollout, train_truncated=True), mesh.data
    old = TokenBuffer[OldPolicy](batch.tokens, group, CPU)
    for parts in micro_batches_by_rank(batch.trajectories, batch.trained, TokenBudget(4096, 4096), group.size):
        members = parts[min(group.rank, len(parts) - 1)]
        packed = pack([batch.trajectories[member] for member in members])
        micro = MicroBatch(members, batch.token_indices(members), packed, group.rank >= len(parts))
        batch.support(members)
        values = batch.advantage[micro.indices]
        batch.mismatch_of(members, values)
        old.write(micro, OldPolicy({"sampled": values, "tempered": values}, values, values[:, None][:, :0], {}, None))
    old.all_gather()
    return batch, old.values


STAGES = (stop_strings, record_supports, write_file, replay_file, save_checkpoint, load_checkpoint, learner, ranks)


def stages() -> None:
    def measure(stage: Callable[[Workload, Meter], None], workload: Workload) -> Meter:
        reuse_freed_memory(sharded=stage is ranks)  # as a run does
        stage(workload, meter := Meter())
        return meter

    print("| stage | supports | µs a token, 1x | 10x | bytes a token, 1x | 10x |\n" + "| --- " * 6 + "|")
    for flat in (False, True):
        with TemporaryDirectory() as small, TemporaryDirectory() as large:
            length = 25 if flat else 1000
            sizes = Workload(4, length, flat, Path(small)), Workload(20, 2 * length, flat, Path(large))
            for stage in STAGES[flat:]:
                meters = [(*_forked(partial(measure, stage, size)), size.tokens) for size in sizes]
                cells = [stage.__name__.replace("_", " "), "flat" if flat else "top-k"]
                cells += [f"{1e6 * meter.seconds / tokens:.2f}" for meter, tokens in meters]
                cells += [f"{meter.bytes / tokens:,.0f}" for meter, tokens in meters]
                print(f"| {' | '.join(cells)} |", flush=True)


def stop() -> None:
    with TemporaryDirectory() as folder:
        keys = _run_keys(Path(folder), len(tokenizer())) | {"sampling.max_new_tokens": 128, "rollout.prompts": 8}
        del keys["out"]
        with rollgrad.Trainer(keys) as plain, rollgrad.Trainer(keys, **{"sampling.stop": list(STOPS)}) as stopping:
            rounds = [[_sampling_time(trainer) for trainer in (plain, stopping)] for _ in range(8)][1:]
    without, with_stops = (1e6 * median(times) for times in zip(*rounds, strict=True))
    ratio = median(second / first for first, second in rounds)
    print(f"stop: {with_stops:.1f} µs a token with four stop strings and {without:.1f} without: {ratio:.2f}")


def _sampling_time(trainer: rollgrad.Trainer) -> float:
    start = time.process_time()
    trajectories = trainer.collect().trajectories
    return (time.process_time() - start) / sum(len(t.completion_ids) for t in trajectories)


def resume() -> None:
    with TemporaryDirectory() as folder:
        keys = _run_keys(Path(folder), VOCABULARY) | {"sampling.max_new_tokens": 96, "rollout.prompts": 4}
        keys |= {"sampling.top_p": 0.9, "rollout.max_staleness": 1}
        runs = [{"steps": 2, "checkpoint.every": None, "out": f"{folder}/unsaved"}, {"steps": 1}, {"steps": 2}]
        train, save, resumed = (isolated("benchmarks.bookkeeping:training_peak", keys | run) / 2**20 for run in runs)
    print(f"resume: {resumed:,.0f} MB to resume, {save:,.0f} to save and {train:,.0f} to train: {resumed / train:.2f}")


def training_peak(keys: dict[str, Any]) -> int:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # of the completions that reach the length limit, as nearly all do
    rollgrad.train(keys, progress=False)
    return _status("VmHWM")


def _run_keys(folder: Path, vocabulary: int) -> dict[str, Any]:
    """For a random two-layer model, whose distribution is flat."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    for part in (transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **sizes)), tokenizer()):
        part.save_pretrained(folder / "m")
    return {
        "model": {"name": str(folder / "m"), "device": "cpu", "dtype": "float32"},
        "data": [{"prompt": f"Count to {number}."} for number in range(32)],
        "rewards": ["benchmarks.workloads:noise"],
        "rollout.group_size": GROUP_SIZE,
        "out": str(folder / "run"),
    }


def tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Byte-level BPE, trained on the README."""
    core, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1000, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train([str(TEXT)], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _forked(*works: Callable[[], Any]) -> list[Any]:
    """Runs each in a process of its own, all at once."""
    context, started = multiprocessing.get_context("fork"), []
    for work in works:
        receiver, sender = context.Pipe(duplex=False)
        (process := context.Process(target=lambda work=work, sender=sender: sender.send(work()))).start()
        sender.close()  # so that a failure ends the wait
        started.append((process, receiver))
    results = [receiver.recv() for _, receiver in started]
    for process, _ in started:
        process.join()
    return results


def main() -> None:
    parts = {part.__name__: part for part in (stages, stop, resume)}
    parser = ArgumentParser(
        "python -m benchmarks.bookkeeping", description=__doc__, formatter_class=RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)} (default: all of them)")
    names = parser.parse_args().parts
    if unknown := [name for name in names if name not in parts]:
        parser.error(f"there is no part {unknown[0]}. Choose from {', '.join(parts)}.")
    os.environ.update(QUIET, TOKENIZERS_PARALLELISM="false")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for name, part in parts.items():
        if name in names or not names:
            part()


if __name__ == "__main__":
    main()
