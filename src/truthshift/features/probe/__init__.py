"""`probe`: the layers where a classifier can read truth."""
