"""Steps that are replayed as CUDA graphs, on simulated ones. `tests/devices/test_compile.py` meets the real ones."""

import copy
import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import simgraphs
import torch
from torch import nn

import abreast
from abreast._compile import capture

import simdevices
from helpers.members import Model, mlp
from helpers.steps import WARM_UP, Twins, cnn, ensemble, loss_of, member_adam, plain_step, slow_path_warnings
from helpers.steps import batch as batch_on_cpu
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")
DEVICE = torch.device("sim:1")  # It is not the current one.


@pytest.fixture(autouse=True)
def replays():
    """The mock of `CUDAGraph.replay`."""
    counted = mock.patch.object(simgraphs.CUDAGraph, "replay", autospec=True, side_effect=simgraphs.CUDAGraph.replay)
    with simgraphs.installed(), mock.patch.dict(capture._pools, clear=True), counted as replay:
        yield replay
    assert not simgraphs.stuck and gc.isenabled()
    assert simdevices.current_device() == 0 and simdevices.current_stream(DEVICE).stream_id == 0


def first_and_sweep(cases):
    first, *others = cases
    return [first, *(pytest.param(case, marks=pytest.mark.sweep) for case in others)]


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


def batch(rows=5, device=DEVICE):
    return abreast.gather(batch_on_cpu(rows), device)


def twins_of(make_step=plain_step, model=None, device=DEVICE, optimizer=sgd):
    return Twins(make_step, (nn.Linear(4, 2) if model is None else model).to(device), optimizer)


def launches(twins, *args):
    """One step of each twin. Says whether the compiled one launched a graph, and was not the trial of it."""
    before = simgraphs.CUDAGraph.replay.call_count
    return twins.step(*(args or batch())) and simgraphs.CUDAGraph.replay.call_count == before + 1


def is_captured(twins, make_batch=batch):
    return [launches(twins, *make_batch()) for _ in range(WARM_UP + 1)][-1]


def assert_refused(twins, reason, make_batch=batch):
    """Every step is right, the last ones are replayed without a CUDA graph, and one warning gives the `reason`."""
    with slow_path_warnings() as caught:
        assert not is_captured(twins, make_batch) and twins.step(*make_batch())
    (message,) = (str(warning.message) for warning in caught)
    assert "will not use its captured CUDA graph" in message and reason in message


def with_forward(forward):
    return twins_of(model=Model(forward, f=nn.Linear(4, 2)))


def with_result(result):
    """Twins whose step also returns `result(run, x, y)`."""

    def make_step(run):
        step = plain_step(run)
        return lambda x, y: (step(x, y), result(run, x, y))

    return twins_of(make_step)


def dropout():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2))


# Equal to the eager step


@pytest.mark.parametrize("optimizer", first_and_sweep([member_adam, partial(torch.optim.Adam, lr=0.01)]))
def test_many_steps_with_a_scheduler_and_dropout(optimizer):
    twins = twins_of(model=ensemble(dropout), optimizer=optimizer)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(run.optimizer, 0.1, total_steps=30) for run in twins.runs]
    launched = []
    for _ in range(14):
        launched.append(launches(twins))
        for scheduler in schedulers:
            scheduler.step()
    assert all(launched[WARM_UP:])


def test_draws_are_fresh_and_repeat_under_a_seed(replays):
    x, draw = torch.ones(99, device=DEVICE), abreast.compile(lambda x: torch.dropout(x, 0.5, True), backend="eager")
    torch.manual_seed(1)
    masks = torch.stack([draw(x) for _ in range(10)])
    torch.manual_seed(1)
    assert_same(masks, torch.stack([torch.dropout(x, 0.5, True) for _ in range(10)]))
    assert replays.call_count >= 10 - WARM_UP


@pytest.mark.sweep
def test_batch_norm_and_a_checkpoint():
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.f, x, use_reentrant=False)

    assert is_captured(twins_of(model=ensemble(lambda: nn.Sequential(cnn(), Model(forward, f=mlp(2, 4, 2))))))


def test_momentum():
    assert is_captured(twins_of(optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.2)))


def test_gradients_that_accumulate():
    def make_step(run):
        return lambda x, y: loss_of(run.model, x, y).backward()

    assert is_captured(twins_of(make_step))


@pytest.mark.sweep
def test_gradients_that_are_zeroed_and_clipped_and_a_loss_that_is_read():
    def make_step(run):
        def step(x, y):
            run.optimizer.zero_grad(set_to_none=False)
            loss = loss_of(run.model, x, y)
            loss.backward()
            abreast.optim.clip_grad_norm_(run.model.parameters(), 0.1)
            run.optimizer.step()
            return loss.item()

        return step

    assert is_captured(twins_of(make_step, ensemble(), optimizer=member_adam))


def test_a_constant_on_the_cpu():
    def forward(self, x):
        h = self.f(x) * torch.tensor(0.5)
        h[:, 0] = 1
        return h

    assert is_captured(with_forward(forward))


def test_the_callers_autocast_is_not_applied_twice():
    def make_step(run):
        def step(x, y):
            with torch.no_grad(), torch.autocast("sim", enabled=False):
                return run.model(x)

        return step

    twins = twins_of(make_step, ensemble().float())
    with torch.autocast("sim"):
        assert is_captured(twins, lambda: [x.float() for x in batch()])


@pytest.mark.parametrize("view", [lambda x: x[:, 1:5], lambda x: x[:1, :4].expand(5, 4), lambda x: x[:4, :5].T])
def test_an_argument_that_is_a_view(view, replays):
    model = ensemble().to(DEVICE).requires_grad_(False)
    compiled = abreast.compile(model, backend="eager")
    for _ in range(WARM_UP + 2):
        replays.reset_mock()
        x = view(torch.randn(5, 6, device=DEVICE))
        assert_same(compiled(x), model(x))
    assert replays.call_count == 1


def test_a_write_to_an_argument_reaches_it():
    assert is_captured(with_result(lambda run, x, y: x.mul_(2).sum()))


def test_writes_are_counted():
    twins = twins_of()
    assert is_captured(twins)
    stale = twins.runs[1].model(batch()[0].requires_grad_())
    assert launches(twins)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.sum().backward()


# Results


def test_results_outlive_later_steps_of_any_graph():
    twins, kept = twins_of(), []
    assert is_captured(twins) and is_captured(twins, partial(batch, 7))
    for rows in (5, 7, 5, 5):
        assert launches(twins, *batch(rows))
        kept.append([twins.result, *(parameter.grad for parameter in twins.runs[1].model.parameters())])
        kept.append([x.clone() for x in kept[-1]])
    assert_same(kept[::2], kept[1::2])


def test_results_that_share_memory_still_do():
    def views(run, x, y):
        h = x * 2
        return h[1:, 2], h, h.T, (y + 1)[2:]

    twins = with_result(views)
    assert is_captured(twins)
    _, (column, whole, transposed, _) = twins.steps[1](*batch())
    whole.zero_()
    assert not column.any() and not transposed.any()


def test_results_that_are_views_of_an_argument_and_of_a_weight():
    twins = with_result(lambda run, x, y: (x[1:, 2], run.model.weight.detach()[1]))
    assert is_captured(twins)
    x, y = (rows[4:] for rows in batch(9))
    _, (column, row) = twins.steps[1](x, y)
    assert (column.data_ptr(), row.data_ptr()) == (x[1:, 2].data_ptr(), twins.runs[1].model.weight[1].data_ptr())


# Memory


def test_loading_state_keeps_the_graph():
    twins, state = twins_of(model=ensemble(), optimizer=member_adam), ensemble().state_dict()
    assert is_captured(twins)
    twins.edit(lambda run: run.model.load_state_dict(state))
    assert launches(twins)
    twins.edit(lambda run: run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict())))
    assert is_captured(twins)


def test_weights_that_are_swapped_out_and_back():
    twins = twins_of()
    assert is_captured(twins)
    weights = [next(run.model.parameters()) for run in twins.runs]
    old = [weight.data for weight in weights]
    before = old[1].clone()
    for weight in weights:
        weight.data = weight.data * 2
    assert not launches(twins) and not launches(twins)
    assert_same(old[1], before)
    for weight, data in zip(weights, old, strict=True):
        weight.data = data
    assert launches(twins)


def test_weights_that_have_moved_for_good_are_captured_again():
    twins = twins_of()
    assert is_captured(twins)
    twins.edit(lambda run: run.model.cpu().to(DEVICE))
    launched = [launches(twins) for _ in range(12)]
    assert not launched[0] and launched[-1]


@pytest.mark.sweep
def test_cases_share_a_pool_that_goes_with_them(replays):
    for _ in range(2):
        twins = twins_of()
        assert is_captured(twins) and is_captured(twins, partial(batch, 7))
        graphs = weakref.WeakSet(call.args[0] for call in replays.call_args_list)
        assert len(graphs) == 2 and len({graph.pool() for graph in graphs}) == 1
        replays.reset_mock()
        del twins
        gc.collect()
        assert not graphs


@pytest.mark.sweep
def test_a_step_that_fills_the_device_is_not_captured():
    twins = twins_of()
    with mock.patch.object(simdevices, "mem_get_info", return_value=(1024, 1 << 30)):
        assert not is_captured(twins) and twins.step(*batch())


@pytest.mark.sweep
def test_two_devices():
    for device in ("sim:2", "sim:3"):
        assert is_captured(twins_of(device=device), partial(batch, device=device))


@pytest.mark.sweep
def test_a_replay_on_another_stream_waits_for_the_last():
    twins, current = twins_of(), mock.Mock()
    assert is_captured(twins)
    with mock.patch.object(torch.accelerator, "current_stream", return_value=current):
        assert launches(twins) and launches(twins)
    current.wait_stream.assert_called_once_with(simdevices.current_stream(DEVICE))


def test_inside_the_callers_own_capture():
    x, double = torch.ones(3, device=DEVICE), abreast.compile(lambda x: x * 2, backend="eager")
    for _ in range(WARM_UP):
        double(x)
    graph = simgraphs.CUDAGraph()
    with simgraphs.graph(graph, stream=torch.Stream(DEVICE)):
        (y,) = double._cases[0].program.run(x)  # A simulated capture is a mode, under which a call would be eager.
    x.fill_(4)
    graph.replay()
    assert y.tolist() == [8, 8, 8]


# Refusals


ELSEWHERE = {
    "a draw": lambda self, x: self.f(x) * torch.rand(()),
    "an upload": lambda self, x: self.f(x) + torch.arange(2.0).to(DEVICE, non_blocking=True),
    "an uploaded constant": lambda self, x: self.f(x) + torch.tensor(2.0).to(DEVICE, non_blocking=True),
    "a download": lambda self, x: self.f(x) * x.sum().to("cpu", non_blocking=True),
    "the current device": lambda self, x: self.f(x) + torch.ones(2, device="sim").to(DEVICE),
}


@pytest.mark.parametrize("name", first_and_sweep(ELSEWHERE))
def test_work_on_another_device_is_not_captured(name):
    assert_refused(with_forward(ELSEWHERE[name]), "not on sim:1")


@pytest.mark.sweep
def test_a_scalar_on_the_cpu_is_not_frozen():
    def make_step(run):
        step = plain_step(run)
        return lambda x, y, scale: step(x * scale, y)

    assert_refused(twins_of(make_step), "not on sim:1", lambda: (*batch(), torch.rand(())))


def test_a_write_to_one_of_two_arguments_that_overlap():
    def overlapping():
        x, _ = batch()
        return x, x[:, :2]

    assert_refused(with_result(lambda run, x, y: x.mul_(1).sum() + y.sum()), "shares memory", overlapping)


def test_a_capture_that_fails_leaves_torch_in_order():
    working = twins_of()
    assert is_captured(working)
    assert_refused(with_forward(lambda self, x: self.f(x) + torch.linalg.inv(x[:2, :2])[0]), "during capture")
    assert not simgraphs.stuck and simdevices.current_stream(DEVICE).stream_id == 0
    assert launches(working) and is_captured(twins_of())


def test_an_interrupted_capture():
    twins = twins_of()
    interrupting = mock.patch.object(simgraphs, "_waits", side_effect=[False] * 5 + [KeyboardInterrupt, False])
    with interrupting, pytest.raises(KeyboardInterrupt):
        for _ in range(WARM_UP):
            before = copy.deepcopy(twins.runs[1].model.state_dict())
            twins.steps[1](*batch())
    assert_same(twins.runs[1].model.state_dict(), before, 0)


def lose_last_write(kernels):
    del kernels[max(index for index, (func, *_) in enumerate(kernels) if func._schema.is_mutable)]


SABOTAGE = {
    "nothing runs": lambda kernels: kernels.clear(),
    "the last write is lost": lose_last_write,
    "it runs twice": lambda kernels: kernels.extend(kernels.copy()),
}


@pytest.mark.parametrize("name", first_and_sweep(SABOTAGE))
def test_a_graph_that_is_silently_wrong_is_refused(name):
    stock = simgraphs.CUDAGraph.capture_end

    def capture_end(graph):
        stock(graph)
        SABOTAGE[name](graph._capture.kernels)

    with mock.patch.object(simgraphs.CUDAGraph, "capture_end", capture_end):
        assert_refused(twins_of(), "gave another result")


@pytest.mark.sweep
def test_a_draw_that_is_frozen_is_refused():
    twins = with_forward(lambda self, x: self.f(x) * torch.tensor(1.0).uniform_())
    assert_refused(twins, "gave another result")
