# The quick start, with LoRA instead of full fine-tuning.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32 # so that the result is the same on every machine
  lora: {rank: 16, alpha: 32}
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
  lr: 2.0e-4
steps: 40
