"""From the user's data to prompts: reading rows, encoding them, and the order in which they are trained on."""

from rollgrad.tasks.builtin import BUILTIN_TASKS
from rollgrad.tasks.encoding import encode_prompts
from rollgrad.tasks.order import prompt_order
from rollgrad.tasks.rows import Rows, read_rows

__all__ = ["BUILTIN_TASKS", "Rows", "encode_prompts", "prompt_order", "read_rows"]
