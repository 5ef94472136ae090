"""`evaluate` and `judge`: what steering gains and costs."""
