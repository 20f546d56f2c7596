"""Models at full size for the planner, and a real training step of any plan for them on the simulated devices."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("examples", "tests", "tests/simdevices")]

import torch
import torch.nn.functional as F
from torch import nn
from video_model import VideoClassifier

import abreast
from abreast._placement.plan.machine import Speeds

from benchmarks.hollow import Hollow
from benchmarks.placement_replay import replayed_seconds, speed_up
from helpers.placement import UNet, mlp, peaks
from helpers.twins import sim
from vision import declare_missing_operators

DEVICES = sim(4)


@dataclass
class Run:
    """One step: its replayed time, its speed-up if only products and convolutions took time, and each device's peak."""

    seconds: float
    by_flops: float
    peaks: dict[str, int]


@dataclass
class Workload:
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    memory: float = 12e9
    #: The modules that a search deals to the stages, in the order in which they run.
    blocks: list[str] = field(default_factory=list)
    #: If set, the batch is token ids below this, and the model computes its own loss.
    vocabulary: int = 0

    def model(self) -> nn.Module:
        declare_missing_operators()
        with torch.device("meta"):
            return self.make()

    def arguments(self) -> tuple[tuple[torch.Tensor], dict]:
        if not self.vocabulary:
            return (torch.empty(self.shape, device=DEVICES[0]),), {}
        ids = torch.randint(self.vocabulary, self.shape).to(DEVICES[0])
        return (ids,), {"labels": ids, "use_cache": False}

    def plan(self, **options) -> abreast.Plan:
        return abreast.plan(self.model(), *self.arguments(), devices=DEVICES, **{"memory": self.memory, **options})

    def run(self, plan: abreast.Plan | dict) -> Run:
        """The second step with Adam, since the first learns what to send ahead. It adds to the first's gradients."""
        with peaks(capacity=1e12) as found, Hollow() as log:
            model, (args, kwargs) = abreast.ModelParallel(self.model(), plan).to_empty(), self.arguments()
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(2):
                log.events.clear()
                self._loss(model(*args, **kwargs)).backward()
                optimizer.step()
        seconds = replayed_seconds(log.events, **asdict(Speeds()))
        return Run(seconds, speed_up(log.events), {device: found[device] for device in DEVICES})

    def _loss(self, result) -> torch.Tensor:
        if self.vocabulary:
            return result.loss
        return F.cross_entropy(result, torch.zeros_like(result[:, 0], dtype=torch.int64))


def _gpt2(layers: int, width: int, vocabulary: int = 50257) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": layers, "n_embd": width, "n_head": 16, "vocab_size": vocabulary}
    model = GPT2LMHeadModel(GPT2Config(**sizes, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0))
    model.loss_type = "ForCausalLM"
    return model


def _resnet() -> nn.Module:
    from torchvision.models import resnet18

    return resnet18()


def _encoder() -> nn.Module:
    layers = (nn.TransformerEncoderLayer(1024, 16, 4096, 0.0, batch_first=True) for _ in range(8))
    return nn.Sequential(*layers, nn.Linear(1024, 2))


def _numbered(pattern: str, numbers) -> list[str]:
    return [pattern.format(number) for number in numbers]


FOUNDING = {
    "10 clips of 16 frames": Workload(VideoClassifier, (10, 16, 3, 299, 299)),
    "1 clip of 160 frames": Workload(VideoClassifier, (1, 160, 3, 299, 299)),
}
_RESNET = ["conv1", "bn1", *(f"layer{i}.{j}" for i in range(1, 5) for j in range(2)), "fc"]
_UNET = [*_numbered("down.{}", range(4)), *(f"{part}.{i}" for i in range(3) for part in ("grow", "up")), "head"]
_GPT2 = ["transformer.wte", "transformer.wpe", *_numbered("transformer.h.{}", range(6)), "transformer.ln_f", "lm_head"]
OTHERS = {
    "GPT-2, 6 layers of 2048, 16 x 512 tokens": Workload(lambda: _gpt2(6, 2048), (16, 512), 12e9, _GPT2, 50257),
    "MLP, 8 layers of 8192, 8192 rows": Workload(lambda: mlp(8, 8192), (8192, 8192), 8e9, _numbered("{}", range(8))),
    "ResNet-18, 256 images": Workload(_resnet, (256, 3, 224, 224), 12e9, _RESNET),
    "U-Net, 6 images of 512 pixels": Workload(lambda: UNet(64), (6, 3, 512, 512), 12e9, _UNET),
    "encoder, 8 layers, 12 x 2048 tokens": Workload(_encoder, (12, 2048, 1024), 6e9, _numbered("{}", range(9))),
}
