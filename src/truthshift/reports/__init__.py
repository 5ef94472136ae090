"""The page model, charts, tables and terminal output. It imports no feature."""
