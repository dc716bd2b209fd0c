"""Rewrites a model for training: the step with its updates, data parallelism and LoRA."""
