"""Tokens in, completions out. Nothing here knows about the loss."""
