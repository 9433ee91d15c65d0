"""What is checked before any weight is loaded: the configuration, the inputs and the memory."""
