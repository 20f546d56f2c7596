"""`abreast.explain`, and the warnings that name a line of the user's code."""
