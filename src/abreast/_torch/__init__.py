"""Every private torch name that abreast uses, and every patch of torch."""

from abreast._torch.private import *  # noqa: F403
