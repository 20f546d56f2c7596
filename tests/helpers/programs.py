"""Small programs that, between them, use every rule of the split and the stacked tensor.

Each takes a batch `x` [6, 4, 4] and a weight `w` [4, 4], and is quick. A new rule needs a line here.
"""

import copy

import torch
from torch.nn import functional as F
from torch.nn.utils import rnn

import abreast
from abreast._ops.over_rows import over_rows


def ids(x):
    """Integers from 0 to 3, with the shape of `x`."""
    return (x.detach().abs() * 10).long() % 4


def labels(x):
    return ids(x)[:, 0, 0]


def image(x):
    return x.reshape(6, 4, 2, 2)


def gates(w, count):
    """The two weights of a recurrent layer."""
    return [w.repeat(count, 1) * 0.5, w.t().repeat(count, 1) * 0.3]


def lstm(x, w):
    state = x.new_zeros(1, 6, 4), x.new_ones(1, 6, 4)
    with torch.backends.mkldnn.flags(False, allow_tf32=None):
        return torch.lstm(x, state, gates(w, 4), False, 1, 0.0, False, False, True)


def packed(x, w):
    return rnn.pad_packed_sequence(rnn.pack_padded_sequence(x, [4, 4, 3, 2, 2, 1], True), True)[0]


def assigned(x, w):
    x[:, 1] = w[0]
    return x


def drawn(draw):
    """The shape of a draw. Its values have tests of their own."""
    return lambda x, w: draw(x).detach() * 0


OPERATIONS = [
    # Elements
    lambda x, w: (F.softplus(x, 2), x.masked_fill(w > 0, 1), x.new_tensor([1, 2]), torch.fft.rfft(x).real),
    lambda x, w: (x * w, x.exp(), F.relu(x), x.clamp(-0.5, 0.5), torch.where(x > 0, x, w), x.clone()),
    lambda x, w: (x.float().double(), x.to(torch.int32), x.type(torch.int32), x.type_as(w), torch.as_tensor(x)),
    lambda x, w: (torch.zeros_like(x), x.new_ones(6, 2), torch.broadcast_tensors(x, w)),
    lambda x, w: (torch.isin(ids(x), ids(w)[0, :2]), torch.equal(x, x + 1), x.is_floating_point()),
    lambda x, w: ((x > 100).any().item(), f"{(x.detach() * 0).abs().sum():.1f}", torch._is_all_true(x > 0)),
    drawn(torch.randn_like),
    drawn(F.dropout),
    drawn(lambda x: F.dropout2d(image(x))),
    drawn(lambda x: torch.multinomial(x[:, 0].abs(), 2)),
    # Axes
    lambda x, w: (x.softmax(1), x.cumsum(1), x.narrow(1, 1, 2), x.sort(1), x.topk(2), x.unbind(1), x.chunk(2, 1)),
    lambda x, w: (F.normalize(x), x.roll(1, 1), x.repeat_interleave(2, 1), x.diagonal(0, 1, 2), x.flip(1), x.tril()),
    lambda x, w: (x.transpose(1, 2), x.movedim(1, 2), x.mT, x.unsqueeze(1).squeeze(1), x.unflatten(1, (2, 2))),
    lambda x, w: (torch.diag_embed(x), x.diag_embed(1, 0, 2), x[:, 0].diag_embed(offset=-1, dim1=1, dim2=0)),
    lambda x, w: (x.sum(1), x.max(1), x.norm(), torch.linalg.vector_norm(x, dim=1)),
    lambda x, w: (torch.cat([x, x], 1), torch.stack([x, x], 1), torch.hstack([x, x]), x.repeat(1, 2, 1)),
    # Shapes and layout
    lambda x, w: (x.view(6, 16), x.ravel(), x.flatten(1), x.mT.contiguous(), x[:, :1].expand(6, 3, 4), x.view_as(x)),
    lambda x, w: (x.stride(), x.is_conj(), x.clone().unsqueeze_(1), x.detach().clone().resize_(6, 4, 4)),
    # Indices
    assigned,
    lambda x, w: (x[:, 1:], x.gather(1, ids(x)), x.take_along_dim(ids(x), 1), F.one_hot(ids(x), 4)),
    lambda x, w: x.index_select(1, torch.tensor([2, 0], device=x.device)),
    lambda x, w: x.index_fill(1, torch.tensor([2, 0], device=x.device), 1.0),
    lambda x, w: x.masked_select(x.detach() < 100),
    lambda x, w: F.embedding(ids(x), w, padding_idx=1),
    lambda x, w: F.embedding_bag(ids(x)[:, 0], w),
    # Products
    lambda x, w: (F.linear(x, w, w[0]), x @ w, torch.bmm(x, x), torch.addmm(w[0], x[:, 0], w)),
    lambda x, w: (torch.einsum("bij,jk->bik", x, w), torch.outer(x[:, 0, 0], w[0]), F.cosine_similarity(x, x + 1)),
    lambda x, w: F.bilinear(x, x, w[None]),
    lambda x, w: torch.cdist(x, x + 1),
    lambda x, w: F.scaled_dot_product_attention(x, x * 2, x + 1),
    lambda x, w: F.multi_head_attention_forward(
        *[x.transpose(0, 1)] * 3, 4, 2, w.repeat(3, 1), None, None, None, False, 0.0, w, None
    ),
    # Layers
    lambda x, w: (F.conv1d(x, w[..., None], w[0]), F.conv_transpose2d(image(x), w.view(4, 1, 2, 2))),
    lambda x, w: (F.avg_pool1d(x, 2), F.max_pool2d(image(x), 2), F.avg_pool3d(x.reshape(6, 2, 2, 2, 2), 2)),
    lambda x, w: (F.interpolate(x, 6), F.pad(x, (1, 2), "reflect"), F.pixel_shuffle(image(x), 2), F.prelu(x, w[0])),
    lambda x, w: F.grid_sample(image(x), F.affine_grid(x[:, :2, :3], [6, 4, 2, 2], False), align_corners=False),
    lambda x, w: (F.batch_norm(x, None, None, w[0], w[1], True), F.instance_norm(x), F.local_response_norm(x, 2)),
    lambda x, w: (F.layer_norm(x, [4], w[0], w[1]), F.rms_norm(x, [4], w[0]), F.group_norm(x, 2, w[0], w[1])),
    lambda x, w: torch._weight_norm(w * 2, w[:, :1].contiguous()),
    lambda x, w: torch.gru_cell(x[:, 0], x[:, 1], *gates(w, 3)),
    lstm,
    packed,
    # Losses
    lambda x, w: (F.mse_loss(x, x * w), F.cross_entropy(x[:, 0], labels(x), ignore_index=1)),
    lambda x, w: F.triplet_margin_loss(x[:, 0], x[:, 1], x[:, 2]),
    lambda x, w: F.ctc_loss(x.transpose(0, 1).log_softmax(2), labels(x)[:, None].clamp(min=1), [4] * 6, [1] * 6),
]


def gradient_of_a_leaf(x, w):
    leaf = x.detach().clone().requires_grad_()
    leaf.data = leaf.data * 2
    leaf.grad = torch.ones_like(leaf)
    square = leaf.square()
    square.register_hook(lambda grad: grad * 3)
    square.backward(torch.ones_like(square))
    return leaf.grad, leaf.is_leaf


def gradient_inside(x, w):
    leaf = x.detach()
    torch.Tensor.requires_grad.__set__(leaf, True)
    return torch.autograd.grad(leaf.sin().sum(), leaf)


def grouped(x, w):
    """Small integers, since it works in float32."""
    ends = torch.tensor([1, 6], dtype=torch.int32, device=x.device)
    return F.grouped_mm(ids(x)[:, 0].float(), ids(w).float().repeat(2, 1, 1), offs=ends)


AUTOGRAD = [gradient_of_a_leaf, gradient_inside]

#: What a stacked tensor cannot do, or does otherwise than a plain one.
SPLIT_ONLY = [
    lambda x, w: torch.nn.init.constant_(x.detach().clone().requires_grad_(), 2) * w,
    lambda x, w: (x.index_put((x[:, 0, 0] > 0,), w, accumulate=True), (x > 0).nonzero()),
    lambda x, w: over_rows(lambda rows, shared: [rows[0] @ shared[0]], [x], [w], written=[], random=False),
    lambda x, w: (x._base is None, x.tolist(), bool(repr(x))),
    lambda x, w: (x.detach().numpy().tolist(), copy.deepcopy(x.detach())),
    lambda x, w: abreast.functional.linear(x[:, 0], x),
    lambda x, w: (labels(x).bincount(), torch.histc(x.detach(), 4, -1, 1)),
    grouped,
]
