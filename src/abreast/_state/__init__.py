"""The user's Python objects: walking them, copying modules, and undoing a run of the user's code."""
