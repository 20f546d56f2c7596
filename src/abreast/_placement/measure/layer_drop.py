"""Forces the draws by which a model skips layers, as in `if torch.rand([]) < p`, so that a measured step skips none."""

from __future__ import annotations

import random
import sys
from typing import Any, Literal

from torch import Tensor

from abreast._ops.op import Op

#: Whether such draws come out near 1 or near 0. Either may be the one that keeps a layer.
Extreme = Literal["high", "low"]

_DRAWS = frozenset({"rand", "rand_like", "uniform_", "bernoulli", "bernoulli_"})
# One draw may have a number for each layer. A larger draw is noise or a mask.
_MOST_ELEMENTS = 256
# With all 624 words of its state set to one of these, the Mersenne Twister's next 312 floats are near 1, or near 0.
_WORDS = {"high": 0x12DD9BB3, "low": 1}
#: After so many forced draws, the model is assumed to loop until it draws a different number.
MOST_DRAWS = 2000


def may_decide(op: Op, result: Any) -> bool:
    """Whether `op` drew a few numbers between 0 and 1."""
    if op.name not in _DRAWS or not isinstance(result, Tensor) or result.numel() > _MOST_ELEMENTS:
        return False
    return op.name != "uniform_" or (op["from"], op["to"]) == (0, 1)


def value_for(op: Op, extreme: Extreme) -> float:
    """The value to which the draw `op` is forced."""
    if op.name in ("bernoulli", "bernoulli_"):
        return float(extreme == "high")
    return 1 - 2**-8 if extreme == "high" else 2**-8


def force_host_draws(extreme: Extreme) -> None:
    """Force the next draws of Python's and NumPy's default generators. Call it in a sandbox, which restores them."""
    words = [_WORDS[extreme]] * 624
    random.setstate((random.Random.VERSION, (*words, 0), None))
    if (numpy := sys.modules.get("numpy.random")) and numpy.get_state(legacy=False)["bit_generator"] == "MT19937":
        numpy.set_state(("MT19937", words, 0))
