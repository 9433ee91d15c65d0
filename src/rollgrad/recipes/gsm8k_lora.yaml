# SmolLM2-1.7B-Instruct with LoRA on grade-school maths word problems (Cobbe et al., 2021), sized for a GPU of 16 GB.
# On a CPU, set rollout.prompts=2 rollout.group_size=4 data.eval=null eval=null. For less memory: model.quantize=nf4.
model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
  prompt_template: "{question}\nThink step by step, and end with the final number."
rewards: [math]
sampling:
  max_new_tokens: 320
rollout:
  prompts: 16
  group_size: 8
objective:
  correction: {} # for the difference between sampler and trainer in bfloat16
  anchors:
    start: {coef: 0} # only logged
update:
  lr: 2.0e-5
eval:
  samples: 1
  every: 50
steps: 200
