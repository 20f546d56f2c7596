"""Keeps gradients right where the graph holds copies of the user's tensors."""
