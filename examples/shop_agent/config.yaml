model: { name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32 }
data: { train: train.jsonl, eval: eval.jsonl }
environment: { agent: episode.py:play, max_turn_tokens: 40 }
sampling: { max_new_tokens: 128 }
rollout: { prompts: 4, group_size: 8 }
update: { lr: 1e-5 }
eval: { samples: 4 }
steps: 20
out: ../../runs/shop_agent
