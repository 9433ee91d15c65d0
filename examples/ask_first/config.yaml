# rollgrad train examples/ask_first/config.yaml
# A blind guess wins 25% of games. To win every game, the model must not guess in its first turn, and then use the hint.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: { train: prompts.jsonl, eval: prompts.jsonl, chat: true }
environment: { function: game.py:Boxes, max_turns: 2, max_turn_tokens: 8 }
sampling: { temperature: 0.7, max_new_tokens: 48, stop: [".", ",", "!", "?", "\n"] }
rollout: { prompts: 4 }
update: { lr: 2e-5 }
eval: { samples: 32 }
steps: 20
out: ../../runs/ask_first
