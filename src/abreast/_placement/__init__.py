"""One model's layers over several devices, in three parts that stay apart.

Measure (`measure`) turns a training step into numbers, a `Profile`. Plan (`planner`) is a pure function from those
numbers and the budgets to a `Plan`. Run (`call`, `pipeline`) needs only the plan.
"""
