"""A mixture of experts, in the ways in which people write its loop."""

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


STYLES = [by_one_hot, by_assignment, by_nonzero, by_copy, by_mask, by_lists]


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
