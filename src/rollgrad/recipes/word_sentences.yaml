# Trains a 135M model to put a few given words in a sentence. Each prompt has many right answers.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32 # in bfloat16, small updates have no effect until they accumulate, and this run is too short for that
data:
  train: word_sentences
  eval: word_sentences:test[:36]
rewards: [uses_words]
sampling:
  max_new_tokens: 20
  stop: [".", "!", "?", "\n"]
rollout:
  prompts: 4
  group_size: 8
algorithm: grpo
update:
  lr: 3.0e-5
eval:
  samples: 64
  k: [1, 4, 16, 64]
log:
  top_k: 3
steps: 30
