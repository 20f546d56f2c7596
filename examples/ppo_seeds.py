"""Trains 32 seeds of a PPO agent on Gymnasium's CartPole at once, timed beside the plain loop.

Each agent has its own weights, environments and experience. The loop too steps all environments in one call, and
computes all advantages in one, so only the networks and their optimizers differ between the two.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import abreast

from plain_loop import Loop, race

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
ENVIRONMENTS, STEPS, EPOCHS = 8, 64, 10  # For each agent and round.
DISCOUNT, LAMBDA, CLIP = 0.99, 0.95, 0.2


class Agent(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)) for _ in range(2)
        )

    def forward(self, states: Tensor) -> Tensor:
        """[..., 2]: the logit of pushing to the right, and the value."""
        return torch.cat([self.actor(states), self.critic(states)], -1)


def train(predict: Callable[[Tensor], Tensor], optimizer, count: int) -> Iterator[Tensor]:
    """Yields [N] after each round: each agent's mean return, over the latest episode of each of its environments."""
    world = gymnasium.make_vec("CartPole-v1", count * ENVIRONMENTS, vectorization_mode="vector_entry_point")
    chance = torch.Generator().manual_seed(0)

    def by_agent(array) -> Tensor:
        return torch.tensor(array, dtype=torch.get_default_dtype(), device=DEVICE).unflatten(0, (count, ENVIRONMENTS))

    state = by_agent(world.reset(seed=0)[0])
    ended, running, returns = torch.zeros(3, count, ENVIRONMENTS, device=DEVICE)
    while True:
        experience = []
        with torch.no_grad():
            for _ in range(STEPS):
                logit, value = predict(state).unbind(-1)
                action = torch.rand(logit.shape, generator=chance).to(DEVICE) < logit.sigmoid()
                after, reward, fell, timed_out = map(by_agent, world.step(action.flatten().long().cpu().numpy())[:4])
                counts, ended = 1 - ended, fell.maximum(timed_out)  # The step after an episode's end only resets.
                experience.append((state, 2 * action - 1, logit, value, reward, fell, ended, counts))
                state, running = after, running + reward
                returns, running = returns.lerp(running, ended), running * (1 - ended)
            following, advantage, advantages = predict(state)[..., 1], 0, []
        for _, _, _, value, reward, fell, end, _ in reversed(experience):
            surprise = (1 - DISCOUNT) * reward + DISCOUNT * (1 - fell) * following - value  # Values go up to 1.
            following, advantage = value, surprise + DISCOUNT * LAMBDA * (1 - end) * advantage
            advantages.insert(0, advantage)
        states, signs, logits, values, *_, counts = (torch.cat(column, 1) for column in zip(*experience, strict=True))
        advantages = torch.cat(advantages, 1)  # [N, STEPS * ENVIRONMENTS]
        targets, chances = values + advantages, (signs * logits).sigmoid()
        advantages = (advantages - advantages.mean(1, keepdim=True)) / (advantages.std(1, keepdim=True) + 1e-8)

        for _ in range(EPOCHS):
            logits, values = predict(states).unbind(-1)
            ratios = (signs * logits).sigmoid() / chances
            gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
            losses = (counts * ((values - targets).square() - gains)).mean(1)
            optimizer.zero_grad()
            losses.sum().backward()  # With the sum, each agent has the gradient that it would have alone.
            optimizer.step()
        yield returns.mean(1)


def plot(history: Tensor, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, steps = figure.subplots(), ENVIRONMENTS * STEPS * torch.arange(1, len(history) + 1)
    axes.plot(steps, history, color="tab:blue", alpha=0.25, linewidth=0.8)
    axes.plot(steps, history.quantile(0.5, 1), color="tab:red", label="median")
    axes.set(xlabel="environment steps of each agent", ylabel="return (at most 500)")
    axes.set_title(f"{history.shape[1]} seeds of PPO on CartPole-v1")
    axes.legend()
    figure.savefig(path, dpi=120)


def main(count: int = 32, rounds: int = 64, path: Path = Path("ppo_seeds.png")) -> tuple[Tensor, Tensor]:
    """Returns all that `train` has yielded for the Ensemble, and for the loop."""
    agents, settings = [Agent(seed).to(DEVICE) for seed in range(count)], dict(lr=5e-3, eps=1e-5, weight_decay=0)
    ensemble, loop = abreast.Ensemble(agents), Loop(agents, **settings)  # The Ensemble has copied the weights.
    optimizer = abreast.optim.AdamW(ensemble.parameters(), **settings)
    fused = train(lambda states: ensemble(abreast.each(states)), optimizer, count)
    ours, theirs = race(fused, train(loop.on_each, loop, count), rounds, max(1, rounds // 4))
    print(f"Returns at the end: {ours[-1].min():.0f} to {ours[-1].max():.0f}, with a median of {ours[-1].median():.0f}")
    plot(ours, path)
    print(f"Saved {path}")
    return ours, theirs


if __name__ == "__main__":
    main()
