"""Code around a model, as docs/large-models.md has it. Each recipe takes `wrap`, and returns the tensors to compare."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 2))


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def train(model, after_step=lambda: None, penalty=lambda loss: 0):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.arange(72.0).sin().view(3, 6, 4):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        (loss + penalty(loss)).backward()
        optimizer.step()
        after_step()
    return list(model.parameters())


def averaged_model(wrap):
    ema = AveragedModel(module := network(), multi_avg_fn=get_ema_multi_avg_fn(0.9))
    model, ema.module = wrap(module), wrap(ema.module)
    train(model, lambda: ema.update_parameters(model))
    return [*ema.parameters(), ema(torch.ones(3, 4))]


def by_hand(wrap):
    @torch.no_grad()
    def update():
        for average, p in zip(ema.parameters(), model.parameters(), strict=True):
            average.lerp_(p, 0.1)
            average.data *= 0.9

    model, ema = wrap(network()), wrap(network())
    train(model, update)
    return [*ema.parameters(), ema(torch.ones(3, 4))]


def ema_model(wrap):
    from diffusers.training_utils import EMAModel

    model = wrap(network())
    ema = EMAModel(model.parameters())
    train(model, lambda: ema.step(model.parameters()))
    ema.store(model.parameters())
    ema.copy_to(model.parameters())
    averaged = model(torch.ones(3, 4))
    ema.restore(model.parameters())
    return [*ema.shadow_params, averaged, model(torch.ones(3, 4))]


def penalty(wrap):
    model = wrap(network())
    return train(model, penalty=lambda loss: sum(whole(p.norm()).to(loss.device) for p in model.parameters()))


RECIPES = {recipe.__name__: recipe for recipe in (averaged_model, by_hand, ema_model, penalty)}
#: Importing diffusers takes many seconds.
NAMES = [pytest.param(name, marks=[pytest.mark.sweep] if name == "ema_model" else []) for name in RECIPES]


def saved_pipeline(wrap, folder, wait=lambda: None):
    """The weights of a wrapped UNet, and those in the pipeline that it has been saved into."""
    import diffusers

    blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[4])
    unet = diffusers.UNet2DModel(4, 1, 1, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    wait()
    model = wrap(unet)
    model(torch.randn(4, 1, 4, 4), 3).sample.square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.save_pretrained(folder / "unet")
    again = diffusers.DDPMPipeline.from_pretrained(folder, dtype=torch.get_default_dtype()).unet
    return list(map(whole, model.parameters())), list(again.parameters())
