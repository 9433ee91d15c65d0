# The quick start task with SimKO, top-p, KL to the base model, several updates per rollout and importance sampling.
# It shows that they work together. For what to turn on in a run of your own, see docs/studies.md.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32 # in bfloat16, small updates have no effect until they accumulate, and this run is too short for that
data:
  train: largest_number
  eval: largest_number:test
rewards: [first_number]
sampling:
  top_p: 0.95 # the loss renormalises its log-probs over the tokens that top-p kept
  max_new_tokens: 4
  stop: [".", ",", "\n"]
rollout:
  prompts: 4
  group_size: 8
  precision: int8 # creates a sampler-trainer mismatch for the correction to handle
update:
  lr: 5.0e-6
  epochs: 2 # with 2 mini-batches, four optimizer steps per rollout
  minibatches: 2
objective:
  simko: {}
  correction: {mode: mask, low: 0.5, high: 2.0}
  anchors: # reference models
    pretrained: {model: HuggingFaceTB/SmolLM2-135M, estimator: exact, coef: 0.01}
steps: 30
