"""A model so small that every completion can be listed, which gives an expected gradient with no sampling noise."""
