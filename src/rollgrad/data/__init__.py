"""From the user's data to prompts: reading rows, formatting them and tokenizing them."""

from rollgrad.data.mixture import Mixture
from rollgrad.data.rows import Rows, read_rows
from rollgrad.data.tokenization import encode_prompts

__all__ = ["Mixture", "Rows", "encode_prompts", "read_rows"]
