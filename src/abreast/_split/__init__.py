"""The split tensor: one batch over several devices."""

import abreast._split.tensor  # isort: skip  (first, as it and the fallback import each other)
import abreast._split.rules  # noqa: F401  (fills the tables)
