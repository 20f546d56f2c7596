"""Plan: a pure function from a `Profile` and the budgets to a `Plan`, which can be saved and edited."""
