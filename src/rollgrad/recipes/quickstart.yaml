# Trains a 135M model to pick the largest of four numbers, in a few minutes on a laptop.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32 # in bfloat16, small updates have no effect until they accumulate, and this run is too short for that
data:
  train: largest_number
  eval: largest_number:test
rewards: [first_number]
sampling:
  max_new_tokens: 4
  stop: [".", ",", "\n"]
rollout:
  prompts: 4
  group_size: 8
update:
  lr: 1.0e-5
log:
  top_k: 3
steps: 40
