"""The `Job` and `Result` types that features implement, and the runner that all jobs share."""
