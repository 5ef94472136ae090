"""The command `demo`, and its model-written inputs."""
