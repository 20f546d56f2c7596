"""The stack of transforms, and how each torch call reaches it."""
