"""Every patch is in the table and on the user's page, and tests itself on a torch that we have not tested."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import abreast
from abreast._torch import patches

PATCHES = {name: patch for name, patch in vars(patches).items() if isinstance(patch, patches.Patch)}


def run(program):
    program = f"import sys; sys.path[:] = {sys.path}\n{program}"
    subprocess.run([sys.executable, "-W", "error", "-W", "ignore:`torch.jit", "-c", program], check=True)


def test_the_page_lists_the_table():
    page = (Path(__file__).parents[2] / "docs/patches.md").read_text()
    rows = re.findall(r"^\| (.*?) \| (.*?) \| .* \|$", page, re.M)[1:]
    assert rows == [(patch.target, patch.purpose) for patch in PATCHES.values()]
    assert all(f"{name} {', '.join(versions)}" in page for name, versions in patches.TESTED_VERSIONS.items())


def test_no_other_code_patches_torch():
    ours = r"(torch|dist|nn|F|Tensor)\b"
    patching = re.compile(rf"^\s*{ours}\.[\w.]+ = |setattr\({ours}|register_(module|optimizer)_\w*hook", re.M)
    files = Path(abreast.__file__).parent.rglob("*.py")
    assert {path.parent.name for path in files if patching.search(path.read_text())} == {"_torch"}


SELF_TESTS = """
import dataclasses, pytest, torch
from vision import declare_missing_operators
declare_missing_operators()
import torchmetrics
from torch.distributed.tensor import DTensor
from abreast._torch import patches

class Kind(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    __torch_dispatch__ = classmethod(lambda *args: NotImplemented)

through = lambda stock, *args, **kwargs: stock(*args, **kwargs)
opaque = lambda owner, run, args, kwargs: run(*args, **kwargs)
nothing = lambda *args: None
harmless = dict(
    reroute_function_apply=[opaque], reroute_scripts=[opaque], reroute_variable=[through], reroute_checkpoint=[through],
    reroute_compiled_code=[nothing], reroute_backward=[through], wrap_module_backward_hooks=[lambda hook: hook],
    on_buffer_registration=[nothing], on_parameter_registration=[nothing],
    before_optimizer_step=[nothing], reroute_loaded_state=[lambda _, value: value], reroute_grouping=[Kind, nothing],
    watch_norm_clipping=[nothing], reroute_collectives=[("allreduce",), lambda name, run, *_: run()],
    reroute_sync_batch_norm=[through],
    reroute_flatten_parameters=[through],
    watch_metric_updates=[torchmetrics.Metric, nothing], reroute_metric_sync=[torchmetrics.Metric, through],
    watch_dtensors=[DTensor, nothing],
)
assert list(harmless) == NAMES
patches.TESTED_VERSIONS.update(torch=("0.0",), torchmetrics=("0.0",))
random_state = torch.get_rng_state()
for name, args in harmless.items():
    patch = getattr(patches, name)
    with pytest.raises((RuntimeError, UserWarning), match="abreast patches"):
        dataclasses.replace(patch, install=nothing)(*args)
    with torch.no_grad(), torch.device("meta"):
        patch(*args)
assert torch.equal(random_state, torch.get_rng_state())
"""


def test_each_self_test_fails_without_its_patch_and_passes_with_it():
    run(f"NAMES = {list(PATCHES)}" + SELF_TESTS)


NEW_TORCH = """
import torch, abreast
from abreast._torch import patches

patches.TESTED_VERSIONS.update(torch=("0.0",))
ensemble = abreast.Ensemble([torch.nn.Linear(2, 2) for _ in range(3)])
ensemble(torch.ones(4, 2)).sum().backward()
model = abreast.DataParallel(torch.nn.Linear(2, 2), ["cpu", "cpu"])
model(torch.ones(4, 2)).sum().backward()
assert model.bias.grad.tolist() == [4, 4]
clip = lambda: torch.nn.utils.clip_grad_norm_([model.module.bias], 1.0)
torch.compile(clip, backend="eager", fullgraph=True)()
"""


@pytest.mark.sweep
def test_wrappers_work_after_the_self_tests():
    run(NEW_TORCH)


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [
        ("2.13.1+cu130", True),
        ("2.14.0", True),
        ("2.14.0.dev1", False),
        ("2.14.0a0+git1", False),
        ("3.0.0", False),
    ],
)
def test_only_an_untested_version_runs_the_self_test_and_only_once(version, is_tested, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    installed, tests = [], []
    patch = patches.Patch("`x`", "y", installed.append, lambda use: tests.append(use) or True)
    for callback in (abs, abs, round):
        patch(callback)
    assert [callback(-1.5) for callback in installed] == [1.5, -2] and len(tests) == (not is_tested)


def test_a_patch_that_fails_is_named_every_time_and_installed_once(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    installed = []
    patch = patches.Patch("`torch.x`", "y works", installed.append, lambda use: False)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"patches `torch.x` so that y works.* torch 3.0.0 .*Install torch 2.14"):
            patch(print)
    assert len(installed) == 1
    with pytest.warns(UserWarning, match="patches `torch.x`"):
        replace(patch, raises=False)(print)


def test_a_torch_that_lacks_a_name_is_refused(monkeypatch):
    monkeypatch.delattr(torch.autograd.function, "_SingleLevelFunction")
    with pytest.raises(RuntimeError, match=r"Function.apply.*_SingleLevelFunction.*Install torch"):
        replace(patches.reroute_function_apply)(print)


LATE_DYNAMO = """
import sys, torch, abreast
from abreast._torch import patches

patches.TESTED_VERSIONS.update(torch=(".".join(torch.__version__.split(".")[:2]),))
ensemble = abreast.Ensemble([torch.nn.Linear(2, 2) for _ in range(3)])
ensemble(torch.ones(4, 2)).sum().backward()
assert "torch._dynamo" not in sys.modules

graphs = []
compiled = lambda: torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)

class Compiling(torch.nn.Linear):
    def forward(self, x):
        return compiled()(super().forward(x))

member = Compiling(2, 2)
torch.testing.assert_close(abreast.Ensemble([member])(torch.ones(2))[0], 2 * (member.weight.sum(1) + member.bias))
assert graphs == []
assert compiled()(torch.ones(())) == 2 and len(graphs) == 1
"""


def test_an_ensemble_does_not_import_dynamo_and_patches_it_when_the_model_does():
    run(LATE_DYNAMO)
