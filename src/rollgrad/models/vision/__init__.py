"""Images in prompts: from a prompt's pictures to what its text decoder takes, and into a forward pass.

A pass runs the model on token ids alone. At the entry of the text decoder, `splicing` puts in what the model's own
forward would have passed there for each prompt with images, which `encoding` gets by running that forward so far.
"""
