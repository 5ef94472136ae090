"""Measures, estimates, tests, splits and classifiers."""
