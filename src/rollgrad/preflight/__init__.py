"""What is checked before the policy's weights are loaded: the configuration, the inputs and the memory."""
