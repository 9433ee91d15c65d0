# rollgrad train examples/own_task/config.yaml out=runs/capitals
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: prompts.jsonl
rewards: [reward.py:names_the_capital]
sampling: {max_new_tokens: 12, stop: ["."]}
rollout: {prompts: 4, group_size: 8}
update: {lr: 1e-5}
steps: 15
