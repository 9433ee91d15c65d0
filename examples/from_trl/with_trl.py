"""A GRPO script for TRL. with_rollgrad.py is its port. Usage: python with_trl.py [MODEL [STEPS]]"""

from task import brevity, callbacks, correct, eval_dataset, has_one_number, model, peft_config, steps, train_dataset
from trl import GRPOConfig, GRPOTrainer

config = GRPOConfig(
    output_dir="runs/with_trl",
    reward_weights=[1.0, 0.5, 0.2],
    max_completion_length=16,
    per_device_train_batch_size=16,
    num_generations=4,
    learning_rate=2e-4,
    max_steps=steps,
    eval_strategy="steps",
    logging_steps=1,
    eval_steps=4,
    save_steps=4,
    metric_for_best_model="reward",
    load_best_model_at_end=True,
    bf16=False,
)
trainer = GRPOTrainer(
    model=model,
    args=config,
    train_dataset=train_dataset,
    eval_dataset=eval_dataset,
    reward_funcs=[correct, has_one_number, brevity],
    peft_config=peft_config,
    callbacks=callbacks,
)
trainer.train()
trainer.save_model("runs/with_trl/best")
