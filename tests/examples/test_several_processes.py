"""The example has one loss curve however it is started, and whatever befalls it."""

import re
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

import several_processes
from helpers.ranks import finished, one_node, torchrun, two_nodes
from helpers.twins import assert_same

EXAMPLE, OPTIONS = several_processes.__file__, ["--steps=8", "--every=2"]

# The first attempt loses rank 1 in the middle of its third step, and the second while it writes the third checkpoint.
ACCIDENTS = f"""
import os, runpy, signal, torch
from torch.distributed.checkpoint import FileSystemWriter

def fatal(owner, name, count):
    stock, calls = getattr(owner, name), []
    def call(*args, **kwargs):
        result = stock(*args, **kwargs)
        calls.append(None)
        if len(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    setattr(owner, name, call)

attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
if attempt == ("1", "0"):
    fatal(torch.optim.Optimizer, "zero_grad", 3)
if attempt == ("1", "1"):
    fatal(FileSystemWriter, "write_data", 2)
runpy.run_path({EXAMPLE!r}, run_name="__main__")
"""


def curve(output):
    return [(int(step), float(loss)) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", output)]


def weights(folder):
    state = {"model": several_processes.network().state_dict()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(state, checkpoint_id=folder / "step-00000008", no_dist=True)
    return state["model"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    command = [sys.executable, EXAMPLE, *OPTIONS, f"--checkpoints={folder}"]
    losses = curve(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert len(losses) == 4 and losses[-1][1] < losses[0][1]
    return losses, weights(folder)


@pytest.mark.sweep
def test_two_nodes_go_on_from_the_checkpoint_of_another_world_size(alone, tmp_path):
    command = [sys.executable, EXAMPLE, "--steps=2", "--every=2", f"--checkpoints={tmp_path}"]
    subprocess.run(command, capture_output=True, check=True)
    (first, output), (second, _) = two_nodes(EXAMPLE, *OPTIONS, "--shard", f"--checkpoints={tmp_path}")
    assert first == second == 0, output
    assert_same(torch.tensor(curve(output), dtype=torch.float64), torch.tensor(alone[0][1:], dtype=torch.float64))
    assert_same(weights(tmp_path), alone[1])


@pytest.mark.sweep
def test_restarts_end_with_the_weights_of_an_unbroken_run(alone, tmp_path):
    (script := tmp_path / "accidents.py").write_text(ACCIDENTS)
    ((status, output),) = finished(
        torchrun(*one_node(2), "--max-restarts=2", script, *OPTIONS, f"--checkpoints={tmp_path}")
    )
    assert status == 0, output
    assert [step for step, _ in curve(output)] == [2, 4, 6, 6, 8]
    assert dict(curve(output)) == pytest.approx(dict(alone[0]), abs=1e-9)
    assert_same(weights(tmp_path), alone[1])
