"""Many models as one. A stacked tensor reports one member's shape and holds all N members' values.

`tensor`, `rules` and `fallback` compute single operations. `call` sees every operation of a call, with `shared` and
`journal` keeping its books. `members` and `weights` give a module's shadows stacked tensors, or with `slices` one
member's own, and `run` makes the call.
"""

from abreast._stacked import dispatch as dispatch
from abreast._stacked import rules as rules
