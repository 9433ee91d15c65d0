# Teaches the form of an answer from 16 demonstrations. The rewards only score the held-out prompts.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
algorithm: sft
data:
  train: data/*-demos.jsonl
  eval:
    numbers: data/numbers-test.jsonl
    cities: data/cities-test.jsonl
  chat: true
rewards: [rewards.py:correct]
sampling: {max_new_tokens: 8}
rollout: {prompts: 4}
update: {lr: 3.0e-5}
eval: {samples: 4}
passes: 2
