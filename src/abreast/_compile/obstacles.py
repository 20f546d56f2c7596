"""`Obstacle`: why some code cannot be replayed."""

from __future__ import annotations

from abreast._explain.report import user_line

_OUTSIDE = "Move that after optimizer.step(), to the end of the compiled function, or out of it."

#: The repair for each kind of obstacle.
_REPAIRS = {
    "value": "Use torch.where for a branch. To log a value, read it after optimizer.step(), or return the tensor.",
    "check": "Pass validate_args=False to the distribution.",
    "shape": "Keep the shape fixed, and multiply by a mask.",
    "stack": "Use torch.stack.",
    "effect": _OUTSIDE + " A number that the function needs can be a buffer that it changes in place.",
    "call": _OUTSIDE,
    "numpy": "Use torch's functions in place of NumPy's. " + _OUTSIDE,
    "random": "Draw from torch's default generator, and do not seed it here. Or draw outside, and pass a tensor.",
    "changing": "Pass a tensor in place of a number or an array, leave out ids and names, and pad to a few shapes.",
    "linalg": "Use the function whose name ends in _ex, such as cholesky_ex, and torch.where on its info.",
    "argument": "Do that to a clone of the argument.",
    "mode": "Call it outside that block.",
    "saving": "Put the checkpoint, or the hooks, inside the compiled function.",
    "step": "Compile the whole step with abreast.compile, with its backward passes inside.",
    "optimizer": "Give it its step after all backward passes. Only SGD, Adam and AdamW "
    "are recorded, and not for half-precision weights or under a GradScaler.",
    "other": "Compile a part of the function that does not do that.",
}


class Obstacle(Exception):
    """`reason` completes "It cannot be replayed, because ...". `where` is the user's file and line."""

    def __init__(self, reason: str, kind: str = "other", where: tuple[str, int] | None = None) -> None:
        super().__init__(reason)
        self.reason, self.kind, self.where = reason, kind, where or user_line()

    @property
    def explanation(self) -> str:
        return f"because {self.reason}. {_REPAIRS[self.kind]}"

    def is_like(self, other: Obstacle) -> bool:
        return (self.reason, self.where) == (other.reason, other.where)
