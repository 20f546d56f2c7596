"""The split tensor: one batch over several devices.

`call.Call` runs a DataParallel call. It splits the `arguments`, runs the model under a `SplitTransform`, and gathers
the `results`. Each operation on a split tensor goes to its rule in `rules`, or else to the `fallback`.

    slot     A position in the list of devices. A device may be listed twice, so a slot is not a device.
    piece    The plain tensor that holds one slot's rows of a split tensor.
    whole    Holding all the rows in one plain tensor, as on one device.
    home     The first device. Whole tensors live there, and split tensors report it as their device.
    replica  A read-only copy of a whole tensor, such as a weight, on the device of a slot.
"""

import abreast._split.rules  # noqa: F401  (fills the tables)
