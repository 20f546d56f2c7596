"""Measure: runs a step without memory, and gives a `Profile` of its allocations."""
