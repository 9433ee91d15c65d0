# RL on a mixture of two tasks, until the held-out accuracy stops rising. Give model.name the result of sft.yaml.
model:
  dtype: float32
data:
  train:
    numbers: {source: data/numbers-train.jsonl, weight: 3}
    cities: {source: data/cities-train.jsonl, weight: 1}
  eval:
    numbers: data/numbers-test.jsonl
    cities: data/cities-test.jsonl
  chat: true
rewards: [rewards.py:correct]
sampling: {max_new_tokens: 8}
rollout: {prompts: 4, group_size: 8}
update: {lr: 1.0e-5}
eval: {every: 10, samples: 4}
checkpoint: {best: pass@1, keep: 1}
callbacks:
  - {function: early_stopping, args: {patience: 2, min_delta: 0.02}}
steps: 200
