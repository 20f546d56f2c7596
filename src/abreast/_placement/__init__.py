"""One model's layers over several devices: `measure` a step, `plan` for it, and `run` by that plan."""
