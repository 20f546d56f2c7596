"""The host holds one file of a checkpoint at a time. Run with `-s` to see the figures."""

import ctypes
import re
import sys
from pathlib import Path

import pytest
import torch

import abreast

from helpers.twins import assert_same, sim
from helpers.users import small_llama

pytestmark = [pytest.mark.sweep, pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")]

SIZES = dict(hidden_size=768, intermediate_size=2048, num_hidden_layers=8, vocab_size=4000, tie_word_embeddings=True)
TOKENS = torch.arange(16).view(4, 4)


def on_host(field):
    """The process's resident bytes, with mapped files, less those of the simulated devices, which are in it too."""
    resident = int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024
    return resident - sum(map(torch.accelerator.memory_allocated, sim(4)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    twin, folder = small_llama(**SIZES), tmp_path_factory.mktemp("llama")
    twin.save_pretrained(folder, max_shard_size="40MB")
    return twin, folder


@pytest.mark.parametrize("kind", ["DataParallel", "ModelParallel"])
def test_loading_takes_little_more_than_the_largest_file(kind, saved, monkeypatch):
    from transformers.trainer_utils import load_sharded_checkpoint

    twin, folder = saved
    with torch.device("meta"):
        empty = small_llama(**SIZES)
    if kind == "DataParallel":
        model = abreast.DataParallel(empty, sim(4), shard=True)
    else:
        model = abreast.ModelParallel(empty, abreast.plan(empty, (TOKENS,), devices=sim(4)))
    peaks, load = [], type(model).load_state_dict

    def measured(*args, **kwargs):
        load(*args, **kwargs)
        peaks.append(on_host("VmHWM") - before)
        Path("/proc/self/clear_refs").write_text("5")  # Starts the peak anew, since the devices' share grows.

    monkeypatch.setattr(type(model), "load_state_dict", measured)
    ctypes.CDLL(None).malloc_trim(0)  # Or the devices would reuse resident memory, and seem to take it from the host.
    Path("/proc/self/clear_refs").write_text("5")
    before = on_host("VmRSS")
    load_sharded_checkpoint(model, folder, strict=False)
    files = [file.stat().st_size for file in folder.glob("*.safetensors")]
    print(f"{kind}: {max(peaks) / max(files):.2f} times the largest of {len(files)} files, of {sum(files)} bytes")
    assert len(peaks) == len(files) > 5
    assert 0.9 * max(files) < max(peaks) < 1.2 * max(files)
    with torch.no_grad():
        assert_same(model(TOKENS).logits, twin(TOKENS).logits, 1e-4)
