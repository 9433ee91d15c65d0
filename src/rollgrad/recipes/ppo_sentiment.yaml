# PPO with a reward model: distilgpt2 learns to continue the opening of a review with positive sentiment.
model:
  name: distilbert/distilgpt2
  dtype: float32 # so that the result is the same on every machine
data:
  train: review_openings
  eval: review_openings:test
rewards:
  - model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
    name: positive
sampling:
  max_new_tokens: 12
  stop: [".", "!", "?", "\n"]
rollout:
  prompts: 32
  group_size: 1
update:
  lr: 2.0e-5
  value_lr: 1.0e-4
  minibatches: 2
algorithm: ppo
objective:
  anchors: # reference models
    start: {model: initial, coef: 0.02, placement: reward}
eval:
  threshold: 0.5
steps: 20
