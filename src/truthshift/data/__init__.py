"""Turns files, hub data sets and Python objects into claims."""
