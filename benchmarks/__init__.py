"""Speed and memory, measured side by side. The commands are the modules `step`, `head` and `scaling`."""
