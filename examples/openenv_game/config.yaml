# pip install openenv
# python examples/openenv_game/server.py &
# rollgrad train examples/openenv_game/config.yaml
model: { name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32 }
data: { chat: true } # no rows: the server makes the problems
environment:
  function: client.py:Session
  args: { url: "http://127.0.0.1:8765" }
  concurrency: 16 # below the server's limit on sessions
  retries: 2
  max_turn_tokens: 12
sampling: { max_new_tokens: 128, stop: [".", "\n"] }
objective: { advantage: { level: turn } }
rollout: { prompts: 4 }
update: { lr: 1e-5 }
eval: { problems: 32, samples: 2, threshold: 0.9 } # a success is three right answers
steps: 15
out: ../../runs/openenv_game
