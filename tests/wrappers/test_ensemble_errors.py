"""Bad input to an Ensemble: each error names the value and the repair."""

import io

import pytest
import torch
from torch import nn

from abreast import DataParallel, Ensemble, each

from helpers.members import Model, Net, loop, mlp, nets, watched
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")


def with_tie_through_memory():
    model = mlp(4, 3, 4)
    model[2].weight = nn.Parameter(model[0].weight.t())
    return model


def with_view():
    model = nn.Linear(4, 3)
    model.transposed = model.weight.t()
    return model


class Marked(nn.Parameter):
    pass


def with_gain(gain):
    model = nn.Linear(4, 3)
    model.weight.gain = gain
    return model


def with_optimizer():
    net = Net()
    net.optimizer = torch.optim.SGD(net.parameters())
    return net


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        (list, ValueError, "at least one member"),
        (Net, TypeError, r"list of modules, but got a Net\. Write"),
        (lambda: mlp(2, 2, 2), TypeError, "but got a Sequential"),
        (lambda: [Net, Net], TypeError, "Member 0 is <class"),
        (lambda: [Net(), Net(7)], ValueError, r"'encoder.0.weight' is .*\[6, 4\].* member 0.*\[7, 4\].* member 1"),
        (lambda: [Net(), Net().float()], ValueError, "float64.*float32.*one Ensemble for each kind"),
        (lambda: [Net(), Net().to("sim:0")], ValueError, "on cpu in member 0.* on sim:0 in member 1"),
        (lambda: [Net(), Net().requires_grad_(False)], ValueError, "frozen parameter"),
        (lambda: [nn.Sequential(nn.ReLU()), nn.Sequential(nn.Tanh())], ValueError, "'0' is a .*ReLU.*Tanh"),
        (lambda: [mlp(2, 2), mlp(2, 2, 2)], ValueError, "'1' is missing in member 0"),
        (lambda: [Net()] * 2, ValueError, "Members 0 and 1 share the parameter.*deepcopy"),
        (lambda: [Net(), with_optimizer()], ValueError, r"Member 1 owns an optimizer.*ensemble\.parameters"),
        (lambda: [nn.LazyLinear(2)], ValueError, "lazy.*Call each member once"),
        (lambda: [torch.jit.script(mlp(2, 2))], TypeError, "Pass the plain module"),
        (lambda: [with_tie_through_memory()], ValueError, r"'0.weight' and '2.weight' .* one memory.*clone"),
        (lambda: [with_view()], ValueError, "'transposed' and 'weight' .* take views of it in forward"),
        (lambda: [Model(None, weight=Marked(torch.ones(2)))], TypeError, "'weight' is a Marked"),
        (lambda: [Model(None, graph=nn.Buffer(torch.eye(2).to_sparse()))], TypeError, "sparse_coo.*as an argument"),
        (lambda: [with_gain(1), with_gain(2)], ValueError, "'gain': 1.*'gain': 2"),
        (lambda: [DataParallel(Net(), ["cpu"])], TypeError, "Pass the plain module"),
        (lambda: [Ensemble(nets()).subset([0])], ValueError, "is a subset. Keep the whole Ensemble"),
    ],
)
def test_bad_members(members, error, message):
    with pytest.raises(error, match=message):
        Ensemble(members())


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda e: e[1], TypeError, r"ensemble\[1\].*ensemble\.member\(i\)"),
        (list, TypeError, r"ensemble\.member\(i\)"),
        (lambda e: e.member(3), IndexError, "no member 3.*0 to 2"),
        (lambda e: e.member("a"), TypeError, "int, but got 'a'"),
        (lambda e: e(each(torch.randn(4, 5, 4))), ValueError, r"shape \[4, 5, 4\], but there are 3 members"),
        (lambda e: e(each([torch.randn(5, 4)] * 2)), ValueError, "2 values, but there are 3 members"),
        (lambda e: e(each(torch.tensor(1.0))), ValueError, r"shape \[\]"),
        (lambda e: e(each(3)), TypeError, "but got 3"),
        (lambda e: e(torch.randn(5, 7)), RuntimeError, r"\(5x7 and 4x6\)"),
        (lambda e: e.subset([0, 0]), ValueError, r"just once, but got \[0, 0\]"),
        (lambda e: e.subset([]), ValueError, "at least one"),
        (lambda e: e.subset(1), TypeError, r"subset\(\[1\]\)"),
        (lambda e: e.grow(), RuntimeError, r"cannot resize.*ensemble\.member\(i\)"),
        (lambda e: e.save(io.BytesIO()), RuntimeError, r"cannot save.*ensemble\.member\(i\)"),
    ],
)
@pytest.mark.parametrize("fuse", [True, False])
def test_bad_use_raises_and_leaves_the_ensemble_working(use, error, message, fuse):
    members, x = nets(), torch.randn(5, 4)
    ensemble = Ensemble(members, fuse=fuse)
    with pytest.raises(error, match=message):
        watched(use, ensemble)
    assert_same(ensemble(x), loop(members, x))


@pytest.mark.parametrize("fuse", [True, False])
def test_the_users_exception_arrives_as_itself(fuse):
    error = KeyError("mine")

    def forward(self, x, fail):
        if fail:
            raise error
        return self.linear(x)

    members, x = [Model(forward, linear=nn.Linear(4, 2)) for _ in range(3)], torch.randn(5, 4)
    ensemble = Ensemble(members, fuse=fuse)
    with pytest.raises(KeyError) as caught:
        ensemble(x, True)
    assert caught.value is error
    assert type(ensemble.linear.weight) is nn.Parameter
    assert_same(ensemble(x, False), loop(members, x, False))


def test_an_optimizer_of_the_original_members_is_caught():
    members = nn.ModuleList(nets())
    optimizer, ensemble = torch.optim.Adam(members.parameters()), Ensemble(members)
    ensemble(torch.randn(5, 4)).sum().backward()
    with pytest.raises(RuntimeError, match=r"original members.*ensemble\.parameters\(\)"):
        optimizer.step()
    loop(members, torch.randn(5, 4)).sum().backward()
    optimizer.step()  # Training the originals for their own sake is no mistake.


def test_a_gradient_hook_that_stacking_drops_warns():
    members = nets()
    members[0].head.bias.register_hook(torch.neg)
    with pytest.warns(UserWarning, match="'head.bias' are not stacked"):
        Ensemble(members)
