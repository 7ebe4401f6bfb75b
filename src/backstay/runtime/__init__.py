"""`AsyncRuntime` and `Runtime`. They check their input and assemble the engine and the features, and nothing else."""
