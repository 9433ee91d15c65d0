# Teaches a 256M vision-language model to count the shapes in a picture. It needs Pillow.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  dtype: float32 # in bfloat16, small updates have no effect until they accumulate, and this run is too short for that
data:
  # Few pictures, as the frozen tower encodes each only once, and that takes longer than training on it.
  train: count_shapes[:60]
  eval: count_shapes:test[:100]
  processor_kwargs: # one tile for each picture, where the default makes 17
    do_image_splitting: false
    size: {longest_edge: 512}
rewards: [first_number]
sampling:
  max_new_tokens: 4
  stop: [".", "\n"]
rollout:
  prompts: 5
  group_size: 16
update:
  lr: 1.0e-5
  schedule: linear
steps: 36
