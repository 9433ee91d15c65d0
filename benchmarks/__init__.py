"""Speed and memory, measured. The commands are the modules `step`, `head`, `scaling`, `pace`, `memory` and `gpu`."""
