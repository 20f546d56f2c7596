"""Indices and lists that refer to a rank's own rows, and the integers and lists that only look like them."""

import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

import abreast

from helpers.after_linear import Of
from helpers.ranks import own
from helpers.twins import assert_same

pytestmark = pytest.mark.ranks(3)
ROWS = (3, 5, 3)


def pair(function, **options):
    twin = Of(function)
    return abreast.DataParallel(copy.deepcopy(twin), batch="local", gather=False, **options), twin


class Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, order):
        return h[order]


def overwritten(h, order):
    result = torch.zeros(len(h), 4)
    result[order] = h
    return result


def wide(order):
    return order[:, None].expand(-1, 4)


PICKS = {
    "mixup": lambda h, order: h[order],
    "with other axes": lambda h, order: h.T[None][..., order.int().long()],
    "index_select": lambda h, order: torch.index_select(h, dim=0, index=order),
    "gather": lambda h, order: h.gather(0, wide(order)),
    "take_along_dim": lambda h, order: h.take_along_dim(order[:, None], 0),
    "scatter": lambda h, order: h.scatter(0, wide(order), h),
    "index_add": lambda h, order: torch.zeros(len(h), 4).index_add(0, order, h),
    "assignment": overwritten,
    "embedding": lambda h, order: F.embedding(order, h),
    "one_hot": lambda h, order: F.one_hot(order, len(h)).double() @ h,
    "contrastive targets": lambda h, order: F.cross_entropy(h @ h.T, order),
    "a loop": lambda h, order: torch.stack([h[i] for i in order]),
    "a list": lambda h, order: h[order.tolist()],
    "the inverse": lambda h, order: h[order.argsort()],
    "a list of rows": lambda h, order: (lambda rows: torch.stack([rows[i] for i in order.tolist()]))(list(h)),
    "pairs": lambda h, order: torch.stack([h[i] + h[j] for i, j in enumerate(order.tolist())]),
    "a mixing matrix": lambda h, order: torch.eye(len(h))[order] @ h,
    "distinct": lambda h, order: h[order.unique()],
    "sorted": lambda h, order: h[order.sort(descending=True)[0]],
    "a new tensor": lambda h, order: h[torch.tensor(order.tolist())],
    "arithmetic": lambda h, order: h[order + 1 - 1],
    "a checkpoint": lambda h, order: checkpoint(lambda h, order: h[order], h, order, use_reentrant=False),
    "a Function": lambda h, order: Pick.apply(h.detach(), order),
}


def test_indices_must_count_through_the_whole_batch():
    x, first = torch.randn(11, 4), sum(ROWS[: dist.get_rank()])
    orders = [torch.arange(rows).roll(1) for rows in ROWS]
    whole = torch.cat([order + sum(ROWS[:rank]) for rank, order in enumerate(orders)])
    for name, function in PICKS.items():
        model, twin = pair(function)
        with pytest.raises(ValueError, match=rf"'other', which seems to count .*\[3, 5, 3\].*\({first} on this rank"):
            model(own(x, ROWS), orders[dist.get_rank()])
            pytest.fail(name)
        assert_same(abreast.gather(model(own(x, ROWS), orders[dist.get_rank()] + first)), twin(x, whole))


def messages(h, edges):
    source, target = torch.cat([edges, torch.arange(len(h)).expand(2, -1)], 1)
    return torch.zeros_like(h).index_add(0, target, h[source])


def adjacency(h, edges):
    weights = torch.ones(edges.shape[1])
    return torch.sparse_coo_tensor(edges, weights, (len(h), len(h)), check_invariants=True).to_dense() @ h


@pytest.mark.parametrize("function", [messages, adjacency, "per_device"])
def test_the_edges_of_a_graph(function):
    function = abreast.per_device(lambda h, edges: h[edges[0]].sum(0) + h) if function == "per_device" else function
    (model, twin), x = pair(function, dims={"other": 1}), torch.randn(11, 4)
    edges = [torch.randint(rows, (2, 5 + rows)) for rows in ROWS]
    with pytest.raises(ValueError, match="add the rows of the earlier ranks to 'other'"):
        model(own(x, ROWS), edges[dist.get_rank()])
    edges = [each + sum(ROWS[:rank]) for rank, each in enumerate(edges)]
    assert_same(abreast.gather(model(own(x, ROWS), edges[dist.get_rank()])), twin(x, torch.cat(edges, 1)))


def test_a_column_of_indices_among_floats_and_a_split_tensor_outside_a_call():
    model, _ = pair(lambda h, targets: h[(targets * torch.tensor([1.0, 32.0]))[:, 0].long()], dims={"other": 0})
    x = own(torch.randn(11, 4), ROWS)
    with pytest.raises(ValueError, match="takes 'other', which seems"):
        model(x, torch.tensor([[1, 0.5], [0, 0.7]]))
    with pytest.raises(ValueError, match=r"takes .*abreast\.split"):
        abreast.split(x)[abreast.split(torch.arange(len(x)))]


def test_shared_edges_of_one_ranks_rows_warn():
    (model, twin), x = pair(messages, dims={"other": None}), torch.randn(9, 4)
    edges = torch.tensor([[0, 1, 2], [1, 2, 0]])
    with pytest.warns(UserWarning, match="'other' is shared by the ranks, and may count a rank's own 3 rows"):
        assert_same(abreast.gather(model(own(x, (3, 3, 3)), edges)), twin(x, edges))


def test_offsets_that_reach_python():
    model, _ = pair(lambda h, ends: [h[ends[i] : ends[i + 1]].sum() for i in range(len(ends) - 1)], dims={"other": 0})
    x = own(torch.randn(11, 4), ROWS)
    with pytest.raises(ValueError, match="takes 'other', which seems to count"):
        model(x, torch.tensor([0, 1, 1, len(x)]))


def test_groups_must_be_numbered_through_the_whole_batch():
    model, twin = pair(lambda h, groups: torch.zeros(int(groups.max()) + 1, 4).index_add(0, groups, h))
    x, groups = torch.randn(11, 4), torch.tensor([0, 0, 1, 2, 3, 3, 3, 3, 4, 5, 5])
    with pytest.raises(ValueError, match=r"pools rows by 'other', which numbers its \[2, 2, 2\] groups from 0"):
        model(own(x, ROWS), own(groups, ROWS) - 2 * dist.get_rank())
    assert_same(model(own(x, ROWS), own(groups, ROWS)), twin(x, groups))
    for function in (lambda h, groups: h[groups == 1].sum(0), lambda h, groups: F.one_hot(groups).double().T @ h):
        with pytest.warns(UserWarning, match="may single rows out by 'other'"):
            pair(function)[0](own(x, ROWS), own(groups, ROWS) - 2 * dist.get_rank())
        pair(function)[0](own(x, ROWS), own(groups, ROWS))


TABLE = torch.arange(44.0).view(11, 4).double()
LABELS = {
    "a loss": F.cross_entropy,
    "a loss with as many classes as rows": lambda h, labels: F.cross_entropy(h @ TABLE.T, labels),
    "a table as long as the batch": lambda h, labels: h + TABLE[labels] + F.embedding(labels, TABLE),
    "a column of each row": lambda h, labels: h[torch.arange(len(h)), labels] + h.gather(1, labels[:, None])[:, 0],
    "flat positions": lambda h, labels: h.flatten()[torch.arange(len(h)) * 4 + labels],
    "sums of classes": lambda h, labels: torch.zeros(2, 4).index_add(0, labels, h),
    "rows in their order": lambda h, labels: h[labels.argsort(stable=True)] + h[labels.cumsum(0) - labels],
    "the nearest rows": lambda h, labels: h[(h @ h.T + labels).argmin(1)],
    "their own rows": abreast.per_device(lambda h, labels: h[torch.arange(len(h)), labels]),
}


def test_labels_are_not_taken_for_indices():
    x, labels = torch.randn(11, 4), torch.tensor([1, 0, 1, 0, 0, 1, 0, 1, 0, 1, 0])
    for function in LABELS.values():
        model, twin = pair(function)
        assert_same(abreast.gather(model(own(x, ROWS), own(labels, ROWS))), twin(x, labels))


def test_indices_that_have_counted_through_the_batch_are_not_judged_again():
    (model, twin), x = pair(PICKS["mixup"]), torch.randn(11, 4)
    for order in (torch.randperm(11), torch.ones(11, dtype=torch.int64)):
        assert_same(abreast.gather(model(own(x, ROWS), own(order, ROWS))), twin(x, order))


def pooled(h, labels):
    return torch.zeros(2, 4).index_add(0, labels, h)


def test_what_may_be_labels_is_right_and_at_most_warns():
    x, in_order = torch.randn(11, 4), torch.tensor([0, 0, 1, 0, 1, 1, 1, 1, 0, 1, 1])
    counting = torch.cat([torch.arange(rows) for rows in ROWS])
    for function, labels, warning in (
        (pooled, in_order, "If they are classes"),
        (lambda h, labels: F.one_hot(labels, 11)[:, :4] * h, in_order.flip(0) * 0, "Unless they are labels"),
        (lambda h, labels: h.sum() + sum(labels.tolist()), counting, None),
        (lambda h, labels: torch.stack([h[i, y % 4] for i, y in enumerate(labels.tolist())]), counting, None),
    ):
        model, twin = pair(function)
        with pytest.warns(UserWarning, match=warning) if warning else nullcontext():
            assert_same(abreast.gather(model(own(x, ROWS), own(labels, ROWS))), twin(x, labels))


def test_values_that_are_meant_can_be_said_to_be():
    x, small = torch.randn(11, 4), torch.tensor([0, 0, 1, 0, 1, 1, 1, 1, 0, 1, 1])
    for function in (PICKS["mixup"], lambda h, labels: torch.zeros(labels.max() + 1, 4).index_add(0, labels, h)):
        with pytest.raises(ValueError, match=r"passing the tensor through abreast\.gather"):
            pair(function)[0](own(x, ROWS), own(small, ROWS))
        model, twin = pair(lambda h, other, function=function: function(h, abreast.gather(other)))
        assert_same(abreast.gather(model(own(x, ROWS), own(small, ROWS))), twin(x, small))


# Lists


def blanked(h, lengths):
    mask = torch.zeros(len(h), 4)
    for i, length in enumerate(lengths):
        mask[i, :length] = 1
    return h * mask


def test_a_list_with_an_entry_for_each_sample_is_refused():
    def boxes(count):
        return torch.randn(count, 4) + dist.get_rank()

    def paired(h, targets):
        return sum((y - target).sum() for y, target in zip(h, targets, strict=False))

    x = own(torch.randn(6, 4), (2, 2, 2))
    warnings.filterwarnings("ignore", "With batch='local' lists are never joined")
    for function, other, dims in (
        (paired, [boxes(2), boxes(2)], None),
        (paired, (3, 1), None),
        (paired, [torch.tensor(1.0)] * 2, None),
        (blanked, (3, 1), None),
        (lambda h, other: [h[i] * other[i] for i in range(len(h))], (3, 1), None),
        (lambda h, order: h[order], torch.tensor([1, 0]).numpy(), None),
        (lambda h, other: [h[i : i + 1] - y for i, y in enumerate(other["y"])], {"y": (boxes(2), boxes(2))}, None),
        (paired, [boxes(3), boxes(1)], {"other": -2}),
        (paired, [boxes(3), boxes(1)], None),
    ):
        with pytest.raises(ValueError, match="Stack or pad a list that has an entry for each sample"):
            pair(function, dims=dims)[0](x, other)
    with pytest.warns(UserWarning, match="'other' may have an entry for each") as caught:
        pair(lambda h, other: h.sum() / sum(other))[0](x, [3, 1])
    assert caught[0].filename == __file__


def test_a_list_of_samples_with_no_other_rows():
    class Pads(nn.Module):
        def forward(self, sequences):
            return pad_sequence(sequences)

    sequences = list(torch.randn(2, 5, 4) + dist.get_rank())
    with pytest.warns(UserWarning, match="may have an entry"), pytest.raises(ValueError, match="pads sequences"):
        abreast.DataParallel(Pads(), batch="local")(sequences)


def test_lists_that_are_as_long_as_the_batch_by_chance():
    x, views = torch.randn(9, 4), torch.randn(2, 9, 4)
    model, twin = pair(lambda h, other: h + sum(other))
    assert_same(abreast.gather(model(own(x[:6], (2,) * 3), list(own(views[:, :6], (2,) * 3, 1)))), twin(x, views)[:6])
    model, twin = pair(lambda h, size: torch.stack([y.view(size) for y in h]))
    for rows in (3, 2):  # The last batch of an epoch is shorter.
        assert_same(abreast.gather(model(own(x[: 3 * rows], (rows,) * 3), [2, 2])), twin(x[: 3 * rows], [2, 2]))


def test_lists_beside_a_model_that_picks_rows():
    x, maps, rows = torch.randn(6, 4), [torch.randn(6, 2, size) for size in (3, 2)], (2, 2, 2)
    for function, other, dims in (
        (lambda h, maps: sum(y.sum() * maps[0][i].sum() for i, y in enumerate(h)), maps, None),
        (lambda h, size: h[0].view(size) + h[-1].view(size), (2, 2), None),
        (lambda h, size: sum(h[i].view(size) for i in range(len(h))), (2, 2), None),
        (lambda h, size: sum(y.view(size) for y in h), [2, 2], {"other": None}),
        (lambda h, views: sum(h.unbind()) * sum(views).sum(), [x, x + 1], {"other": 0}),
    ):
        model, twin = pair(function, dims=dims)
        mine = type(other)(own(each, rows) if torch.is_tensor(each) else each for each in other)
        with pytest.warns(UserWarning, match="takes it for the second") if dims == {"other": 0} else nullcontext():
            assert_same(abreast.gather(model(own(x, rows), mine)), twin(x, other))
