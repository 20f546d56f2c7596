"""A stacked call never leaves the module, or the thread, in a state that other code could see as wrong."""

import concurrent.futures
import contextlib
import copy
import functools
import gc
import io
import queue
import signal
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from abreast import Ensemble, call_each, each, optim

from helpers.garbage import collect_everything
from helpers.interrupts import interrupted_everywhere
from helpers.members import Model, check, loop, mlp, watched
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")
N = 3


def stateful(forward):
    return Model(forward, f=nn.Linear(4, 4), total=nn.Buffer(torch.zeros(4)))


def wrapped(way, forward):
    """A call, and the module whose state it must leave whole."""
    if way == "call_each":
        module = stateful(forward)
        return functools.partial(call_each, module, {"f.weight": torch.randn(N, 4, 4)}), module
    ensemble = Ensemble([stateful(forward) for _ in range(N)], fuse=way != "loop")
    return ensemble.subset([2, 0]) if way == "subset" else ensemble, ensemble


def layout(module):
    tensors = {**module.state_dict(keep_vars=True), **dict(nn.Sequential(module).named_parameters())}
    return {name: (type(x), x.shape) for name, x in tensors.items()}


every_way = pytest.mark.parametrize("way", ["fused", "loop", "subset", "call_each"])


@contextlib.contextmanager
def in_a_thread(save):
    """Yields what has `save` run, and waits for it."""
    asked, done = queue.SimpleQueue(), queue.SimpleQueue()
    thread = threading.Thread(target=lambda: [done.put(save()) for _ in iter(asked.get, None)])
    thread.start()
    try:
        yield lambda: (asked.put(True), done.get(timeout=60))
    finally:
        asked.put(None)
        thread.join()


@contextlib.contextmanager
def in_a_signal_handler(save):
    before = signal.signal(signal.SIGUSR1, lambda number, frame: save())
    try:
        yield lambda: signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)


@every_way
@pytest.mark.parametrize("meanwhile", [in_a_thread, in_a_signal_handler])
def test_a_checkpoint_that_is_saved_during_a_call_is_whole(way, meanwhile):
    files, layouts = [], []

    def save():
        files.append(io.BytesIO())
        torch.save(module.state_dict(), files[-1])
        layouts.append(layout(module))

    def forward(self, x):
        y = self.f(x)
        ask()
        return y

    call, module = wrapped(way, forward)
    before = layout(module)
    with meanwhile(save) as ask:
        call(torch.randn(5, 4))
    assert files and layouts == [before] * len(files)
    for file in files:
        assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=True), module.state_dict(), 0)


@every_way
@pytest.mark.filterwarnings("ignore::abreast.SlowPathWarning")  # call_each gives up its fused attempt.
def test_an_interrupt_anywhere_leaves_the_module_and_the_thread_as_they_were(way):
    def forward(self, x):
        self.total.add_(1)
        return self.f(x)

    call, module = wrapped(way, forward)
    x, before = torch.randn(5, 4), layout(module)
    with torch.no_grad():
        expected = call(x)
        for _ in interrupted_everywhere(lambda: call(x), every=9):
            assert layout(module) == before
        assert_same(call(x), expected)


def test_threads_share_a_module_between_call_each_and_plain_calls():
    module, x, wrong = mlp(4, 4, 2), torch.randn(5, 4), []

    def work(weights):
        expected = torch.stack([torch.func.functional_call(copy.deepcopy(module), {"0.bias": w}, x) for w in weights])
        plain = copy.deepcopy(module)(x)
        for _ in range(30):
            pairs = (call_each(module, {"0.bias": weights}, x), expected), (module(x), plain)
            wrong.extend(pair for pair in pairs if type(pair[0]) is not torch.Tensor or not torch.allclose(*pair))

    threads = [threading.Thread(target=work, args=(torch.randn(N, 4),)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_members_that_differ_in_an_attribute_keep_their_class():
    class Registered(nn.Linear):
        seed = None

        def __init_subclass__(cls):
            pytest.fail("a second class was made")

        def forward(self, x):
            self.name = "overwritten"
            return super().forward(x) * (type(self) is Registered)

    members = [Registered(4, 4) for _ in range(N)]
    for index, member in enumerate(members):
        member.seed = member.name = index
    assert check(members, torch.randn(4)).name == "overwritten"


@pytest.mark.parametrize("fuse", [True, False])
def test_a_hook_looks_its_module_up_and_writes_to_it(fuse):
    members, x, seen = [mlp(4, 3, 2) for _ in range(N)], torch.randn(5, 4), set()
    ensemble = Ensemble(members, fuse=fuse)
    names = {module: name for name, module in ensemble.named_modules()}

    def hook(module, args, y):
        seen.add((names[module], type(module).__name__, module.weight.shape))
        module.output = y.detach()

    dict(ensemble.named_modules())["0"].register_forward_hook(hook)
    ensemble(x)
    assert seen == {("0", "Linear", (3, 4))}
    assert_same(getattr(ensemble, "0").output, loop([member[0] for member in members], x))


@pytest.mark.parametrize("diverges", [False, True])
def test_code_that_names_the_module_itself_gets_the_given_weights(diverges):
    class Sloppy(nn.Linear):
        def forward(self, x):
            scale = self.weight.sum().item() if diverges else 1
            return scale * nn.functional.linear(x, module.weight) + distance(self.weight)

    def distance(weight):
        return (weight - start).square().sum()

    module, x, weights = Sloppy(4, 2), torch.randn(5, 4), torch.randn(N, 2, 4)
    start = module.weight
    expected = torch.stack([torch.func.functional_call(module, {"weight": w}, x) for w in weights])
    assert_same(watched(call_each, module, {"weight": weights}, x)[0], expected)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_cached_method_is_each_members_own_and_is_not_computed_again(fuse):
    class Cached(nn.Linear):
        @functools.cache  # noqa: B019
        def total(self):
            return self.weight.detach().sum()

        def forward(self, x):
            return super().forward(x) * self.total()

    check([Cached(4, 4) for _ in range(N)], torch.randn(4), fuse=fuse, calls=3)
    assert Cached.total.cache_info().currsize == N + (1 if fuse else N)


def keeps_its_output_and_checkpoints(self, x):
    self.last = checkpoint(lambda h: self.f(h).tanh(), self.f(x), use_reentrant=True)
    return self.last * 2


def keeps_its_output_and_hooks_it(self, x):
    self.last = y = self.f(x).tanh()
    y.register_hook(lambda grad: grad * self.f.bias)
    return y * 2


def returns_a_distribution(self, x):
    return torch.distributions.Normal(self.f(x), 1.0)


@every_way
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.f(x),
        keeps_its_output_and_checkpoints,
        keeps_its_output_and_hooks_it,
        returns_a_distribution,
    ],
)
def test_steps_leave_nothing_to_the_collector(way, forward):
    call, module = wrapped(way, forward)
    optimizer, memories = torch.optim.SGD(module.parameters(), 0.01), []

    def step():
        x = torch.randn(5, 4)
        y = call(x)
        y = getattr(y, "loc", y)
        memories.append([weakref.ref(tensor.untyped_storage()) for tensor in (x, y)])
        optimizer.zero_grad()
        y.sum().backward()
        optimizer.step()

    watched(step)
    step()
    collect_everything()
    gc.disable()
    try:
        for _ in range(4):
            step()
        assert not any(reference() for pair in memories[:-1] for reference in pair)
        # torch's checkpoint makes a small cycle of its own, with or without abreast.
        assert forward is keeps_its_output_and_checkpoints or gc.collect() == 0
    finally:
        gc.enable()


def test_other_calls_and_abreasts_optimizers_leave_nothing_to_the_collector():
    def make(index):
        model = Model(lambda self, batch: {"y": [self.again(batch["x"]) * batch["k"]]}, f=nn.Linear(4, 4), seed=index)
        model.again = lambda x: model.f(x)
        model.f.register_forward_hook(lambda module, args, y: y + 1)
        return model

    for fuse in (True, False):
        ensemble = Ensemble(map(make, range(N)), fuse=fuse)
        optimizer = optim.Adam(ensemble.parameters(), [0.1, 0.2, 0.3])
        for turn in range(3):
            if turn == 1:
                collect_everything()
                gc.disable()
            for model in (ensemble, ensemble.subset([0, 2])):
                optimizer.zero_grad()
                model({"x": torch.randn(4), "k": each([torch.ones(())] * len(model))})["y"][0].sum().backward()
                optim.clip_grad_norm_(ensemble.parameters(), 1.0)
                optimizer.step()
        found = gc.collect()
        gc.enable()
        assert found == 0


class Keyed(nn.Module):
    """Tells its layers apart by identity, in sets, dicts and hooks."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.skipped, self.scales, self.outputs = {self.layers[1]}, {self.layers[2]: 2}, {}
        self.layers[0].register_forward_hook(self.remember)

    def remember(self, module, args, y):
        self.outputs[module] = y

    def forward(self, x):
        for layer in self.layers:
            x = x if layer in self.skipped else layer(x) * self.scales.get(layer, 1)
        return x + self.outputs.pop(self.layers[0])


@pytest.mark.parametrize("fuse", [True, False])
def test_members_that_look_their_layers_up(fuse):
    check([Keyed() for _ in range(N)], torch.randn(4), fuse=fuse)


@pytest.mark.parametrize("way", ["fused", "loop", "call_each"])
def test_a_hook_is_given_the_very_module(way):
    call, model = wrapped(way, lambda self, x: self.f(x))
    seen = []
    layer = dict(model.named_modules())["f"]
    layer.register_forward_hook(lambda module, args, y: seen.append((id(module), type(module), module.weight.shape)))
    call(torch.randn(4))
    assert set(seen) == {(id(layer), nn.Linear, (4, 4))} and type(layer._parameters) is dict


def test_call_each_leaves_an_object_that_refers_back_to_the_module_alone():
    class Trainer:
        def __getstate__(self):
            pytest.fail("the trainer was copied")

    module, trainer, weights = (
        Model(lambda self: self.trainer.model.f.bias * 2, f=nn.Linear(4, 4)),
        Trainer(),
        torch.randn(N, 4),
    )
    module.trainer, trainer.model = trainer, module
    assert_same(call_each(module, {"f.bias": weights}), weights * 2)


def test_a_worker_thread_inside_call_each_warns():
    def forward(self, x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(self.f, x).result()

    with pytest.warns(UserWarning, match="forward's own thread"):
        wrapped("call_each", forward)[0](torch.randn(4))


@pytest.mark.parametrize("fuse", [True, False])
def test_a_hook_that_some_members_register_is_theirs_alone(fuse):
    class Tapped(nn.Linear):
        tapped = False

        def tap(self):
            if not self.tapped:
                self.register_forward_hook(lambda module, args, kwargs, y: y * 2, with_kwargs=True)
            self.tapped = True

    members, x = [Tapped(4, 4) for _ in range(N)], torch.randn(4)
    ensemble = Ensemble(members, fuse=fuse)
    for chosen in ([1, 2], [0, 1, 2]):
        watched(ensemble.subset(chosen).tap if len(chosen) < N else ensemble.tap)
        for index in chosen:
            members[index].tap()
        assert_same(watched(ensemble, x)[0], loop(members, x))
        assert_same(ensemble.member(0)(x), members[0](x))


def test_what_stacking_could_not_follow_warns():
    def make():
        model = Model(lambda self, x: (self.handle.remove(), self.cached(x))[1], f=nn.Linear(4, 4))
        model.cached, model.handle = functools.cache(model.f), model.f.register_forward_hook(lambda *_: None)
        return model

    members = [make() for _ in range(N)]
    with pytest.warns(UserWarning) as caught:
        Ensemble(members, fuse=False)(torch.randn(4))
    assert ["handle from before" in str(caught[0].message), "original members" in str(caught[1].message)] == [True] * 2
