"""Every private torch name that abreast uses, and every patch of torch. Callers write `_torch.name`."""

# ruff: noqa: F403
from abreast._torch.autograd import *
from abreast._torch.compiler import *
from abreast._torch.cuda import *
from abreast._torch.direct_apply import direct_apply as direct_apply
from abreast._torch.distributed import *
from abreast._torch.export import *
from abreast._torch.modes import *
from abreast._torch.modules import *
from abreast._torch.operators import *
from abreast._torch.patches import *
from abreast._torch.reroutes import Backward as Backward
from abreast._torch.seals import *
from abreast._torch.settings import Settings as Settings
from abreast._torch.sparse import *
from abreast._torch.tensors import *
from abreast._torch.transforms import *
from abreast._torch.weights import *
