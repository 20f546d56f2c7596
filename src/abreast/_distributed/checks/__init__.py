"""Finds code that was written for DDP, where a model sees one rank's rows, and is wrong on the whole batch."""
