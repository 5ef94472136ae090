"""Runs a language model: capture, score and generate. It knows nothing about truth."""
