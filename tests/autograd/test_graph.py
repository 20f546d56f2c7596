"""Walks over the autograd graph."""

import torch

from abreast._autograd import graph


def diamond():
    x = torch.ones(2, requires_grad=True)
    shared = x.exp()
    left, right = shared.sin(), shared.cos()
    return x, shared.grad_fn, left.grad_fn, right.grad_fn, (left * right).grad_fn


def test_a_walk_gives_each_node_once_and_the_nearest_first():
    x, shared, left, right, top = diamond()
    assert list(graph.walk([None, top, top])) == [top, left, right, shared, *graph.nodes_of([x])]
    assert list(graph.walk([top], stop=lambda node: node is not top)) == [top, left, right]
    assert [leaf is x for leaf in graph.leaves([top])] == [True]


def test_users_and_dependents_follow_the_edges_the_other_way():
    x, shared, left, right, top = diamond()
    users = graph.users([top], stop=lambda node: node is shared)
    assert users == {top: [], left: [(top, 0)], right: [(top, 0)], shared: [(left, 0), (right, 0)]}
    assert graph.dependents([left, *graph.nodes_of([x])], users) == {left, top}


def test_inputs_keep_their_positions_beside_one_that_needs_no_gradient():
    second = torch.ones(2, 2, requires_grad=True).unbind()[1]
    node = (torch.ones(2) * second).grad_fn
    assert graph.inputs(node) == {1: (second.grad_fn, 1)}
    assert list(graph.first_parents(node)) == [node]
