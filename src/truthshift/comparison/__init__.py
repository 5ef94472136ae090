"""`report` and `compare`: results over several runs."""
