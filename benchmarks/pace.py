"""How long a rollout waits for a slow environment: `python -m benchmarks.pace`.

There are 16 episodes of 4 turns, and each is slow in one of them. No rollout can be shorter than the slowest
episode's own waiting, so that is the unit. The model is tiny and random, so that sampling takes little of the time.
"""

import asyncio
import logging
import time
from itertools import count
from statistics import median

import httpx2
import transformers
from tokenizers import Tokenizer, models

import rollgrad

EPISODES, TURNS, SLOW, QUICK, REPEATS = 16, 4, 1.0, 0.05, 3
SLOWEST = SLOW + (TURNS - 1) * QUICK
_numbers = count()


def pauses() -> list[float]:
    """The seconds of each turn of the next episode."""
    slow_turn = next(_numbers) % TURNS
    return [SLOW if turn == slow_turn else QUICK for turn in range(TURNS)]


class Sync:
    def reset(self) -> None:
        self.pauses = pauses()

    def step(self, reply: str) -> tuple[str, float, bool]:
        time.sleep(self.pauses.pop())
        return "b", len(reply), not self.pauses


class Async(Sync):
    async def step(self, reply: str) -> tuple[str, float, bool]:
        await asyncio.sleep(self.pauses.pop())
        return "b", len(reply), not self.pauses


def agent(base_url: str, api_key: str, client: httpx2.Client) -> float:
    messages, headers = [], {"authorization": f"Bearer {api_key}"}
    for pause in pauses():
        messages.append({"role": "user", "content": "b"})
        reply = client.post(f"{base_url}/chat/completions", json={"messages": messages}, headers=headers).json()
        messages.append(reply["choices"][0]["message"])
        time.sleep(pause)
    return len(messages[-1]["content"])


def rollout_seconds(environment: dict[str, object]) -> float:
    vocabulary = {letter: number for number, letter in enumerate("abcd")}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(vocabulary, [])), eos_token="d"
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}d{% endfor %}"
    config = transformers.LlamaConfig(
        vocab_size=4, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, eos_token_id=3
    )
    transformers.set_seed(0)
    model = {"name": transformers.LlamaForCausalLM(config), "dtype": "float32"}
    sizes = {"prompts": 1, "group_size": EPISODES}
    with rollgrad.Trainer(
        model=model, tokenizer=tokenizer, data=["a"], environment=environment, rollout=sizes
    ) as trainer:
        rollouts = [trainer.collect() for _ in range(REPEATS)]
    assert all(t.episode.turns == TURNS for rollout in rollouts for t in rollout.trajectories)
    return median(rollout.metrics["time/collect"] for rollout in rollouts)


def main() -> None:
    logging.disable(logging.WARNING)
    cases: dict[str, dict[str, object]] = {
        "async `step`": {"function": Async},
        f"sync `step`, `concurrency: {EPISODES}`": {"function": Sync, "concurrency": EPISODES},
        "a sync agent": {"agent": agent, "args": {"client": httpx2.Client(trust_env=False)}},
        "sync `step`, without `concurrency`": {"function": Sync},
    }
    print("| environment | seconds | times the slowest episode's waiting |\n| --- | --- | --- |")
    for name, environment in cases.items():
        seconds = rollout_seconds(environment)
        print(f"| {name} | {seconds:.2f} | {seconds / SLOWEST:.2f} |", flush=True)


if __name__ == "__main__":
    main()
