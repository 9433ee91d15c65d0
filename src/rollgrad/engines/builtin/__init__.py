"""The builtin engine: samples from the policy's own modules, in the trainer's process."""
