# Distils SmolLM2-360M-Instruct into the 135M model, on the student's own answers to questions about numbers.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32 # in bfloat16, small updates have no effect until they accumulate, and this run is too short for that
algorithm: distill
objective:
  anchors:
    teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
data:
  train: largest_number
  eval: largest_number:test
sampling:
  max_new_tokens: 4
rollout:
  prompts: 8
update:
  lr: 3.0e-5
  schedule: linear
eval:
  rewards: [first_number] # only to watch: training has no reward
  samples: 4
  k: [1]
steps: 24
