"""Shared by the tests: comparisons with the plain twin, and models."""
