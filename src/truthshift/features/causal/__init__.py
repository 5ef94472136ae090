"""`causal`: whether adding a truth vector flips the verdict."""
