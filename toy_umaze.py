# /// script
# requires-python = ">=3.15"
# dependencies = ["matplotlib>=3.11.2", "pandas>=3.1.2", "torch>=2.16.0", "tqdm>=4.70.2", "tyro>=1.0.17"]
# ///
"""What do f and φ learn? DDPG + HER in a U-shaped maze, with Q = f(s, a)ᵀφ(s, g) and with Q = f(s, a)ᵀφ(g).

States and goals are points in the unit square, an action is a step, and the reward is minus the distance to the goal.
From section 3.1 of Hong, Yang and Agrawal, "Bilinear Value Networks", ICLR 2022, https://arxiv.org/abs/2204.13695

    python toy_umaze.py
"""

import copy
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pandas as pd
import torch
import tyro
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor, nn
from tqdm import trange

LEFT, RIGHT, BOTTOM = 0.4, 0.6, 0.4  # the wall, which hangs from the top
STRIDE, EPISODE_STEPS, TOLERANCE = 0.1, 30, 0.05
EPISODES, UPDATES, BATCH_SIZE = 64, 200, 128  # in each round
GAMMA, TAU, WIDTH, LATENT_DIM = 0.98, 0.5, 64, 16
GOAL = torch.tensor([0.82, 0.82])  # the one in the picture


@dataclass
class Args:
    seed: int = 1
    """the same seed gives the same run"""
    rounds: int = 30
    """rounds of playing and learning, for each critic"""
    run_dir: str | None = None
    """where progress.csv and umaze.png go (a new folder under runs/)"""


def in_wall(point: Tensor) -> Tensor:
    return (point[..., 0] > LEFT) & (point[..., 0] < RIGHT) & (point[..., 1] > BOTTOM)


def random_points(count: int) -> Tensor:
    points = torch.rand(2 * count + 100, 2)
    return points[~in_wall(points)][:count]


def blocked(a: Tensor, b: Tensor) -> Tensor:
    """Whether the straight line hits the wall: is it between the wall's faces in x and in y at once?"""
    shares = (torch.tensor([[[LEFT, BOTTOM]], [[RIGHT, 2]]]) - a) / (b - a)
    return shares.amin(0).amax(-1).clamp(min=0) < shares.amax(0).amin(-1).clamp(max=1)


def step(state: Tensor, action: Tensor) -> Tensor:
    moved = state
    for axes in torch.tensor([[0, 1], [1, 0], [1, 1]]):  # the whole step if it is free, or else a slide along the wall
        target = (state + STRIDE * action * axes).clamp(0, 1)
        moved = torch.where(blocked(state, target)[:, None], moved, target)
    return moved


def rollout(policy: Callable, state: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
    states, actions = [state], []
    for _ in range(EPISODE_STEPS):
        actions.append(policy(states[-1], goal).detach())
        states.append(step(states[-1], actions[-1]))
    return torch.stack(states, 1), torch.stack(actions, 1)


def maze_distance(a: Tensor, b: Tensor) -> Tensor:
    """The shortest way: straight, or round one or both of the wall's corners."""
    corners = torch.tensor([[LEFT - 1e-5, BOTTOM - 1e-5], [RIGHT + 1e-5, BOTTOM - 1e-5]])

    def leg(start: Tensor, end: Tensor) -> Tensor:
        start, end = torch.broadcast_tensors(start, end, a)[:2]
        return (start - end).norm(dim=-1).masked_fill(blocked(start, end), torch.inf)

    ways = [leg(a, b)] + [leg(a, first) + leg(first, last) + leg(last, b) for first in corners for last in corners]
    return torch.stack(ways).amin(0)


def evaluation_tasks() -> tuple[Tensor, Tensor]:
    """300 starts and goals; the wall stands between the first 100."""
    start, goal = random_points(2000), random_points(2000)
    hard = blocked(start, goal)
    chosen = torch.cat([hard.nonzero()[:100, 0], (~hard).nonzero()[:200, 0]])
    return start[chosen], goal[chosen]


def mlp(in_dim: int, hidden_dim: int, out_dim: int) -> nn.Sequential:
    layers = nn.Sequential()
    for sizes in pairwise([in_dim, hidden_dim, hidden_dim, hidden_dim, out_dim]):
        layers.extend([linear := nn.Linear(*sizes), nn.ReLU(inplace=True)])
        nn.init.xavier_uniform_(linear.weight)  # torch's own weights are smaller, and more of their units die
        nn.init.zeros_(linear.bias)
    return layers[:-1]


@torch.no_grad()
def move_toward(target: nn.Module, network: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), network.parameters(), strict=True):
        old.lerp_(new, tau)


def centered(point: Tensor) -> Tensor:
    return 4 * point - 2


class Agent(nn.Module):
    def __init__(self, phi_sees_state: bool) -> None:
        super().__init__()
        self.phi_sees_state = phi_sees_state
        self.actor, self.f, self.phi = mlp(4, WIDTH, 2), mlp(4, WIDTH, LATENT_DIM), mlp(4, WIDTH, LATENT_DIM)

    def act(self, state: Tensor, goal: Tensor) -> Tensor:
        return self.actor(centered(torch.cat([state, goal], -1))).tanh()

    def explore(self, state: Tensor, goal: Tensor) -> Tensor:
        return (self.act(state, goal) + 0.5 * torch.randn_like(state)).clamp(-1, 1)

    def factors(self, state: Tensor, action: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        f = self.f(torch.cat([centered(state), action], -1))
        return f, self.phi(torch.cat([centered(state) * self.phi_sees_state, centered(goal)], -1))

    def q(self, state: Tensor, action: Tensor, goal: Tensor) -> Tensor:
        return torch.linalg.vecdot(*self.factors(state, action, goal))


def sample(states: Tensor, actions: Tensor, goals: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Steps from whole episodes. HER gives half of them a goal that was reached later on."""
    episode, t = torch.randint(len(states), (BATCH_SIZE,)), torch.randint(EPISODE_STEPS, (BATCH_SIZE,))
    future = t + 1 + (torch.rand(BATCH_SIZE) * (EPISODE_STEPS - t)).long()
    goal = torch.where(torch.rand(BATCH_SIZE, 1) < 0.5, states[episode, future], goals[episode])
    return states[episode, t], actions[episode, t], states[episode, t + 1], goal


def train(agent: Agent, rounds: int, tasks: tuple[Tensor, Tensor], name: str) -> list[dict]:
    target = copy.deepcopy(agent).requires_grad_(False)
    optimizer = torch.optim.Adam(agent.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, rounds)
    memory, rows, start = [torch.empty(0)] * 3, [], time.perf_counter()
    for done in (bar := trange(1, rounds + 1, desc=name, unit="round")):
        goals = random_points(EPISODES)
        played = *rollout(agent.explore, random_points(EPISODES), goals), goals
        memory = [torch.cat(pair) for pair in zip(memory, played, strict=True)]
        for update in range(UPDATES):
            state, action, next_state, goal = sample(*memory)
            reward = -(next_state - goal).norm(dim=-1)
            value = (reward + GAMMA * target.q(next_state, target.act(next_state, goal), goal)).clamp(max=0)
            optimizer.zero_grad()
            (agent.q(state, action, goal) - value).square().mean().backward()
            action = agent.act(state, goal)
            actor_loss = 0.02 * action.square().mean() - agent.q(state, action, goal).mean()
            actor_loss.backward(inputs=list(agent.actor.parameters()))
            optimizer.step()
            if update % 10 == 0:
                move_toward(target, agent, TAU)
        schedule.step()
        miss = (rollout(agent.act, *tasks)[0][:, -1] - tasks[1]).norm(dim=-1)
        counts = {"step": done * EPISODES * EPISODE_STEPS, "updates": done * UPDATES}
        success = (miss < TOLERANCE).double().mean().item()
        rows.append(counts | {"seconds": round(time.perf_counter() - start, 3), "success_rate": success})
        bar.set_postfix(success=f"{success:.2f}")
    return rows


def angle(a: Tensor, b: Tensor) -> Tensor:
    return torch.cosine_similarity(a, b).clamp(-1, 1).arccos()


def examine(agent: Agent, state: Tensor, goal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """φ, and its angle to f for the policy's action and for a random one."""
    f_policy, phi = agent.factors(state, agent.act(state, goal), goal)
    f_random, _ = agent.factors(state, 2 * torch.rand_like(state) - 1, goal)
    return phi, angle(f_policy, phi), angle(f_random, phi)


def measure(agent: Agent) -> dict[str, float]:
    state, goal = random_points(5000), random_points(5000)
    phi, policy, random = examine(agent, state, goal)
    correlation = torch.stack([phi.norm(dim=-1), maze_distance(state, goal)]).corrcoef()[0, 1]
    return {
        "correlation of ‖φ‖ with the distance along the maze": correlation.item(),
        "angle of f and φ for the policy's action, in degrees": policy.rad2deg().mean().item(),
        "angle of f and φ for a random action, in degrees": random.rad2deg().mean().item(),
        "share of states where the policy's angle is the smaller": (policy < random).float().mean().item(),
    }


def grid(size: int) -> tuple[Tensor, Tensor]:
    ticks = (torch.arange(size) + 0.5) / size
    return torch.cartesian_prod(ticks, ticks), GOAL.expand(size**2, 2)


def draw(agents: dict[str, Agent], path: Path) -> None:
    figure = Figure(figsize=(15.5, 8.2), layout="constrained")
    titles = "Paths to the goal", "Value Q(s, π(s, g), g)", "φ, projected by PCA", "f, at its angle to φ"
    for axes, (name, agent) in zip(figure.subplots(2, 4), agents.items(), strict=True):
        paths, value, field, angles = axes
        starts = torch.tensor([[0.08, 0.92], [0.3, 0.8], [0.08, 0.5], [0.1, 0.1], [0.55, 0.08], [0.92, 0.15]])
        for way in rollout(agent.act, starts, GOAL.expand_as(starts))[0]:
            paths.plot(*way.T, "o-", markevery=[0], linewidth=2, color="#2166ac", alpha=0.8)

        state, goal = grid(100)
        q = agent.q(state, agent.act(state, goal), goal).masked_fill(in_wall(state), torch.nan)
        image = value.contourf(*(x.reshape(100, 100) for x in (*state.T, q)), levels=14)
        figure.colorbar(image, ax=value, shrink=0.8, pad=0.02, format="%.0f", ticks=range(-50, 1, 2))

        for axis, size, pivot in (field, 15, "mid"), (angles, 5, "tail"):
            state, goal = (x[~in_wall(grid(size)[0])] for x in grid(size))
            phi, policy, random = examine(agent, state, goal)
            # The PCA is not centred, so that a short arrow is a short φ.
            arrow = torch.view_as_complex(phi @ torch.linalg.svd(phi, full_matrices=False).Vh[:2].T)
            arrows = [("φ", "black", arrow / arrow.abs().max())]
            if axis is angles:
                turns = (
                    ("φ", "black", 0 * policy),
                    ("f, random action", "#e7599f", random),
                    ("f, policy", "#2166ac", policy),
                )
                arrows = [(label, color, 0.45 * arrow.sgn() * (1j * turn).exp()) for label, color, turn in turns]
            for label, color, z in arrows:
                axis.quiver(*state.T, z.real, z.imag, color=color, label=label, scale=size, width=0.007, pivot=pivot)

        paths.set_ylabel(name, fontsize=17)
        for axis, title in zip(axes, titles, strict=True):
            axis.add_patch(Rectangle((LEFT, BOTTOM), RIGHT - LEFT, 1 - BOTTOM, color="0.6", zorder=2))
            axis.plot(*GOAL, "*", color="crimson", markersize=20, markeredgecolor="white", zorder=3)
            axis.set(xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[], aspect=1)
            axis.set_title(title if axis.get_subplotspec().is_first_row() else "", fontsize=16)
    angles.legend(ncols=3, loc="upper center", bbox_to_anchor=(0.5, 0), frameon=False, handlelength=1, columnspacing=1)
    figure.savefig(path, dpi=110)


def main(args: Args) -> Path:
    folder = Path(args.run_dir or f"runs/UMaze__toy_umaze__{args.seed}__{time.time_ns() // 1000}")
    if not 0 <= args.seed <= 2**32 or args.rounds < 1:
        sys.exit("error: --seed must be in [0, 2^32], and --rounds at least 1")
    if (folder / "progress.csv").exists():
        sys.exit(f"error: {folder} already holds a run. Choose another --run-dir")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: cannot make --run-dir: {error}")
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    tasks = evaluation_tasks()
    agents = {"Bilinear: f(s, a)ᵀφ(s, g)": Agent(True), "Low rank: f(s, a)ᵀφ(g)": Agent(False)}
    bilinear, low_rank = (pd.DataFrame(train(agent, args.rounds, tasks, name)) for name, agent in agents.items())
    bilinear.assign(low_rank_success_rate=low_rank.success_rate).to_csv(folder / "progress.csv", index=False)
    with torch.no_grad():
        results = pd.DataFrame({name: measure(agent) for name, agent in agents.items()})
        draw(agents, folder / "umaze.png")
    results.loc["success rate"] = bilinear.success_rate.iloc[-1], low_rank.success_rate.iloc[-1]
    print(results.round(2).to_string())
    print(f"Q is at most 0, so the best angle is 90°. The picture is {folder / 'umaze.png'}")
    return folder


if __name__ == "__main__":
    main(tyro.cli(Args))
