"""The port of with_trl.py. Usage: python with_rollgrad.py [MODEL [STEPS]]"""

from task import brevity, callbacks, correct, eval_dataset, has_one_number, model, peft_config, steps, train_dataset

import rollgrad

result = rollgrad.train(
    model={"name": model, "dtype": "float32"},
    data={"train": train_dataset, "eval": eval_dataset},
    rewards=[correct, {"function": has_one_number, "weight": 0.5}, {"function": brevity, "weight": 0.2}],
    peft_config=peft_config,
    callbacks=callbacks,
    sampling={"max_new_tokens": 16},
    rollout={"prompts": 4, "group_size": 4},
    update={"lr": 2e-4, "schedule": "linear"},
    steps=steps,
    eval={"every": 4, "samples": 4},
    checkpoint={"best": "reward/mean"},
    out="runs/with_rollgrad",
)
rollgrad.export(result.out, "runs/with_rollgrad-best", step="best", adapter=True)
