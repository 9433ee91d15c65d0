model:
  name: /RELEASE/models/narrow
  tokenizer: null
  dtype: float32
  device: cpu
  lora: null
  activation_checkpointing: false
  trust_remote_code: false
data:
  train: /RELEASE/train.jsonl
  eval: null
  prompt_column: prompt
  prompt_template: null
  system_prompt: null
  chat: null
  encoding: null
  options: {}
  too_long: error
rewards:
- function: /RELEASE/task.py:vowels
  args: {}
  timeout: null
  workers: 4
  model: null
  tokenizer: null
  label: null
  weight: 1.0
  name: null
environment:
  function: null
  args: {}
  tools: []
  max_turns: 8
  max_turn_tokens: null
  timeout: null
sampling:
  temperature: 1.0
  top_k: null
  top_p: 1.0
  min_p: 0.0
  max_new_tokens: 5
  stop: []
rollout:
  prompts: 2
  group_size: 3
  engine: builtin
  path: null
  save: false
  max_staleness: 0
  precision: null
  resample: 0
  cache_gb: null
  vllm:
    urls: []
    start: null
    transfer: files
    folder: null
    tolerance: null
    concurrency: 128
    timeout: 1800.0
    start_timeout: 900.0
    retries: 3
    python: null
    command: []
    args: []
    env: {}
    host: 127.0.0.1
    port: null
    nccl_host: 127.0.0.1
update:
  optimizer: adamw
  lr: 0.003
  value_lr: null
  weight_decay: 0.0
  schedule: constant
  warmup_steps: 0
  max_grad_norm: 1.0
  minibatches: 1
  epochs: 1
  micro_batch_tokens: auto
algorithm: ppo
objective:
  advantage:
    baseline: gae
    scale: group
    function: null
    gamma: 1.0
    lambda: 0.95
    value_clip: 0.2
    value_coef: 0.1
    critic: /RELEASE/models/narrow
  surrogate: clip
  ratio: token
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  aggregate: token_mean
  train_truncated: true
  views:
    loss: sampled
    kl_policy: tempered
    kl_anchor: null
  entropy_bonus: 0.0
  simko: null
  correction: null
  anchors: {}
  terms: []
eval:
  every: null
  samples: 8
  k:
  - 1
  threshold: 0.0
  sampling: null
  rewards: []
  save: true
log:
  samples: 1
  top_k: 0
  wandb: false
  tensorboard: false
parallel:
  tensor: 1
  context: 1
checkpoint:
  every: 50
  keep: 2
steps: 2
seed: 0
out: /RELEASE/saved/critic_on_two_ranks
