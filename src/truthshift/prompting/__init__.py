"""Prompt templates, control contexts, and the activations that truth vectors come from."""
