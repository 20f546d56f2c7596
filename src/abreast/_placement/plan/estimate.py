"""What the planner predicts of a plan. It is printed and stored, and never affects results."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Load:
    """What a step is predicted to ask of one device. `fixed_bytes` is weights, gradients and optimizer state."""

    peak_bytes: int
    budget_bytes: int
    weight_bytes: int
    fixed_bytes: int
    flops: int


@dataclass(frozen=True)
class Estimate:
    """The call that a plan was measured on, and each device's load."""

    made_for: str
    input_elements: int
    loads: dict[str, Load]


@dataclass(frozen=True)
class Timing:
    """The predicted time of a step, by this plan and on one device with room for it all, at the `speeds` stated."""

    step_ns: int
    one_device_ns: int
    speeds: str
    #: The next best choice, such as "2 replicas of 2 stages". It is empty if there was no other.
    runner_up: str
    runner_up_ns: int
    #: Each kind of operation at which parts of the batch wait for each other, with its count and its place.
    meetings: tuple[str, ...]
