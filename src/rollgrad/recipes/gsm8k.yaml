# Grade-school maths word problems (Cobbe et al., 2021). This model solves few of them. On a GPU,
# use a larger model, raise rollout.prompts, and set data.eval=openai/gsm8k:main:test.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: openai/gsm8k:main:train
  prompt_template: "{question}\nThink step by step, and end with the final number."
rewards: [math]
sampling:
  max_new_tokens: 256
rollout:
  prompts: 4
  group_size: 8
update:
  lr: 3.0e-6
steps: 200
