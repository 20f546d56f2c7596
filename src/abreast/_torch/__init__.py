"""Every private torch name that abreast uses, and every patch of torch. Callers write `_torch.name`."""

# ruff: noqa: F403, F405
from abreast._torch.autograd import *
from abreast._torch.distributed import *
from abreast._torch.modes import *
from abreast._torch.modules import *
from abreast._torch.operators import *
from abreast._torch.patches import *
from abreast._torch.reroutes import Backward as Backward
from abreast._torch.tensors import *
from abreast._torch.transforms import *

# Older names, which callers still use.
new_hollow, names_inputs = new_without_memory, backward_has_inputs
is_sharding_hook, in_sharding_hook = is_fsdp_hook, in_fsdp
run_compiled_code_eagerly = reroute_compiled_code
