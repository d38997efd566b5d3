"""Around the algorithm: the run folder, checkpoints, logs, and checking flags and games."""
