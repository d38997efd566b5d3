"""One file per game; envs.py says what each must define."""
