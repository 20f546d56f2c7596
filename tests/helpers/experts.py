"""A mixture of experts, in the ways in which people write its loop."""

from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn


def by_one_hot(x, chosen, weights, number, expert, out):
    choice, token = torch.where(F.one_hot(chosen, 4).permute(2, 1, 0)[number])
    out.index_add_(0, token, expert(x[token]) * weights[token, choice, None])


def by_assignment(x, chosen, weights, number, expert, out):
    token, choice = torch.where(chosen == number)
    out[token] += weights[token, choice, None] * expert(x[None, token].reshape(-1, 6))


def by_nonzero(x, chosen, weights, number, expert, out):
    token = (chosen == number).any(1).nonzero()
    out.index_put_((token,), expert(x[token]) * weights[token, :1], accumulate=True)


def by_copy(x, chosen, weights, number, expert, out):
    token = torch.nonzero(chosen[:, 0] == number, as_tuple=True)[0]
    out.index_copy_(0, token, expert(x.index_select(0, token)) * weights[token, :1])


def by_mask(x, chosen, weights, number, expert, out):
    mask = chosen[:, 0] == number
    out[mask] = expert(x[mask]) * weights[mask][:, :1]


def by_lists(x, chosen, weights, number, expert, out):
    token, choice = torch.where(chosen == number)
    out.index_add_(0, token, expert(x[token.tolist()]) * weights[token.tolist(), choice.tolist(), None], alpha=2)


def by_gather(x, chosen, weights, number, expert, out):
    token, choice = torch.where(chosen == number)
    index = token[:, None].expand(-1, 6)
    out.scatter_add_(0, index, expert(x.gather(0, index)) * weights[token, choice, None])


def with_capacity(x, chosen, weights, number, expert, out):
    token, choice = (each[:9] for each in torch.where(chosen == number))
    out.index_add_(0, token, expert(x[token]) * weights[token, choice, None])


STYLES = [by_one_hot, by_assignment, by_nonzero, by_copy, by_mask, by_gather, by_lists]


class Mixture(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.gate = style, nn.Linear(6, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 6)) for _ in range(4))

    def forward(self, x, bias=0):
        tokens = x.flatten(0, 1)
        weights, chosen = (self.gate(x) + bias).flatten(0, 1).softmax(-1).topk(2)
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            self.style(tokens, chosen, weights, number, expert, out)
        return out.view_as(x)


def by_counts(m, x, ids, order):
    counts = torch.bincount(ids, minlength=4).tolist()
    return torch.cat([rows @ weight for rows, weight in zip(x[order // 2].split(counts), m.weight, strict=True)])


def by_groups(m, x, ids, order):
    ends = torch.histc(ids.float(), 4, 0, 4).cumsum(0, dtype=torch.int32)
    rows = x[torch.div(order, 2, rounding_mode="floor")]
    return F.grouped_mm(rows, m.weight, offs=ends) + m.bias[ids.sort(stable=True).values]


def copied_back(y, order, weights):
    return (torch.empty_like(y).index_copy_(0, order, y).view(-1, 2, 8) * weights[..., None]).sum(1)


def assigned_back(y, order, weights):
    out = torch.empty_like(y)
    out[order] = y * weights.flatten()[order].unsqueeze(1)
    return out.view(-1, 2, 8).sum(1)


def sorted_back(y, order, weights):
    return (y[order.argsort()].view(-1, 2, 8) * weights[..., None]).sum(1)


def inverted(y, order, weights):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    return (y[inverse].view(-1, 2, 8) * weights[..., None]).sum(1)


def added_back(y, order, weights):
    return weights.new_zeros(len(weights), 8).index_add(0, order // 2, y * weights.view(-1, 1)[order])


WAYS_BACK = [copied_back, assigned_back, sorted_back, inverted, added_back]


class Sorting(nn.Module):
    """Sorts the tokens by expert. A grouped product needs float32."""

    def __init__(self, run, back):
        super().__init__()
        self.run, self.back, self.gate = run, back, nn.Linear(8, 4)
        self.weight, self.bias = nn.Parameter(torch.randn(4, 8, 8) / 4), nn.Parameter(torch.randn(4, 8))

    def forward(self, x, bias=0):
        weights, chosen = (self.gate(x) + bias).flatten(0, 1).softmax(-1).topk(2)
        order = chosen.flatten().argsort()
        return self.back(self.run(self, x.flatten(0, 1), chosen.flatten(), order), order, weights).view_as(x)


def counting_integers():
    """CUDA's `histc` takes integers, and transformers counts on that wherever it is not on the CPU."""
    stock = torch.histc
    return mock.patch.object(torch, "histc", lambda x, **options: stock(x.float(), **options).to(x.dtype))
