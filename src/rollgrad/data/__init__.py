"""From the user's data to prompts: reading rows, encoding them, and the order in which they are trained on."""

from rollgrad.data.builtin_tasks import BUILTIN_TASKS
from rollgrad.data.encoding import encode_prompts
from rollgrad.data.rows import Rows, read_rows

__all__ = ["BUILTIN_TASKS", "Rows", "encode_prompts", "read_rows"]
