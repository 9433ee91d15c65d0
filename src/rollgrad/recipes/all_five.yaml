# The quick start's task with all five methods on.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32 # bfloat16 rounds small updates away until they add up, which a run this short cannot wait for
data:
  train: largest_number
  eval: largest_number:test
rewards: [first_number]
sampling:
  top_p: 0.95 # the loss uses the distribution that was really sampled
  max_new_tokens: 4
  stop: [".", ",", "\n"]
rollout:
  prompts: 4
  group_size: 8
  precision: int8 # a sampler that disagrees with the trainer
update:
  lr: 5.0e-6
  epochs: 2 # four updates for each rollout
  minibatches: 2
objective:
  simko: {}
  correction: {mode: mask, low: 0.5, high: 2.0}
  anchors:
    pretrained: {model: HuggingFaceTB/SmolLM2-135M, estimator: exact, coef: 0.01}
steps: 30
