# /// script
# requires-python = ">=3.15"
# dependencies = [
#     "gymnasium>=1.4.0", "gymnasium-robotics>=1.4.2", "imageio[ffmpeg]>=2.40.0", "mujoco>=4.2.0", "numpy>=2.6.0",
#     "tensorboard>=2.22.0", "torch>=2.16.0", "tqdm>=4.70.2", "tyro>=1.0.17",
# ]
# ///
"""DDPG + HER with a bilinear critic, and the changes that solve tasks in the fewest steps.

The paper's method is ddpg_her_bvn.py: `diff` the two. Here the networks see the goal relative to the achieved one,
replay favours steps that lead somewhere and goals just beyond where they led, values start low, the actor climbs log Q,
the robot explores by roaming from goal to goal, and the learning rate falls as the run goes on.
The critic is from Hong, Yang and Agrawal, "Bilinear Value Networks", ICLR 2022, https://arxiv.org/abs/2204.13695

    python ddpg_her_bvn_plus.py --env-id FetchPickAndPlace-v4
"""

import contextlib
import copy
import csv
import difflib
import io
import json
import os
import re
import sys
import time
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, NoReturn

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.vector import SyncVectorEnv
from torch import Tensor, nn
from torch.optim import Adam
from tqdm import tqdm
lazy import imageio
lazy import mujoco
lazy import wandb
lazy from gymnasium_robotics.utils import mujoco_utils, rotations
lazy from torch.utils.tensorboard import SummaryWriter

type Arrays = dict[str, np.ndarray]
type RewardFn = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass
class Args:
    """Steps are environment steps, summed over all environments."""

    env_id: str = "FetchPush-v4"
    """a gymnasium goal environment; `module:Id` imports your own"""
    seed: int = 1
    """the same seed gives the same run"""
    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    total_timesteps: int | None = None
    """steps to train for (Fetch 200k, Hand 3M)"""
    num_envs: int = 10
    """episodes collected side by side in each round"""
    max_episode_steps: int = 1000
    """the time limit for an environment that declares none"""

    latent_dim: int = 16
    """the size of f's and φ's outputs"""
    hidden_dim: int | None = None
    """the width of the critic's layers (bilinear 176, MLP 256: as many weights in each)"""
    her_ratio: float = 0.8
    """the share of goals relabelled from the episode's future"""
    jitter_prob: float = 0.5
    """the share of those goals that are moved some way toward a desired one"""
    buffer_size: int = 1_000_000
    """steps that the replay buffer holds"""
    batch_size: int = 512
    """steps sampled for each update"""
    learning_starts: int = 2000
    """steps of random actions before the first update"""
    updates_per_step: float | None = None
    """gradient updates for each step (Fetch 0.4, Hand 0.2)"""
    learning_rate: float = 1e-3
    """Adam's step size, for actor and critic"""
    decay_every: int | None = None
    """updates between the learning rate's falls: to a third, a fifth, and so on (Fetch 40k, Hand 175k)"""
    gamma: float = 0.95
    """the discount factor"""
    tau: float = 0.4
    """the share by which the target critic moves, and the target actor an eighth as far..."""
    target_every: int = 10
    """...once in this many updates"""
    action_l2: float | None = None
    """the actor's penalty on its mean squared action (Fetch 0.1, Hand 1)"""
    exploration_noise: float | None = None
    """the std of the Gaussian noise on actions, which span [-1, 1] (Fetch 0.1, Hand 0.2)"""
    random_action_prob: float | None = None
    """the share of actions drawn uniformly instead, and held for a few steps (Fetch 0.2, Hand 0.1)"""

    eval_every: int | None = None
    """steps between evaluations, each with a checkpoint (Fetch 5k, Hand 20k)"""
    eval_episodes: int = 50
    """episodes in each evaluation"""
    run_dir: str | None = None
    """the run's folder (a new one under runs/)"""
    resume: str | None = None
    """continue the run in this folder; --total-timesteps extends it"""
    init_from: str | None = None
    """start from the model in this run's folder"""
    freeze_f: bool = False
    """with --init-from: keep f as it is"""
    reset_f: bool = False
    """with --init-from: learn f anew"""

    cuda: bool = True
    """use a GPU if there is one"""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """of the updates; auto is bf16 on a CPU with instructions for it, and fp32 elsewhere"""
    compile: bool = False
    """compile the losses, with CUDA graphs on a GPU"""
    num_threads: int = 1
    """torch's CPU threads; more pay only for large batches on idle cores"""
    capture_video: bool = False
    """film one episode at each evaluation"""
    track: bool = False
    """log to Weights & Biases too"""
    wandb_project_name: str = "bvn"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team"""


DEFAULTS = {  # (Fetch and all others, Hand)
    "total_timesteps": (200_000, 3_000_000),
    "updates_per_step": (0.4, 0.2),
    "decay_every": (40_000, 175_000),
    "action_l2": (0.1, 1.0),
    "exploration_noise": (0.1, 0.2),
    "random_action_prob": (0.2, 0.1),
    "eval_every": (5_000, 20_000),
}


def mlp(in_dim: int, hidden_dim: int, out_dim: int) -> nn.Sequential:
    layers = nn.Sequential()
    for sizes in pairwise([in_dim, hidden_dim, hidden_dim, hidden_dim, out_dim]):
        norm = nn.LayerNorm(sizes[1], elementwise_affine=False)  # keeps units alive at a high learning rate
        layers.extend([linear := nn.Linear(*sizes), norm, nn.ReLU(inplace=True)])
        nn.init.xavier_uniform_(linear.weight)  # torch's own weights are smaller, and more of their units die
        nn.init.zeros_(linear.bias)
    return layers[:-2]


class Critic(nn.Module):
    """Equation 5: Q(s, a, g) = f(s, a)ᵀφ(s, g)."""

    hidden_dim = 176

    def __init__(self, state_dim: int, action_dim: int, goal_dim: int, args: Args) -> None:
        super().__init__()
        self.f = mlp(state_dim + action_dim, args.hidden_dim, args.latent_dim)
        self.phi = mlp(state_dim + goal_dim, args.hidden_dim, args.latent_dim)

    def forward(self, state: Tensor, action: Tensor, goal: Tensor) -> Tensor:
        f = self.f(torch.cat([state, action], -1))
        phi = self.phi(torch.cat([state, goal], -1))
        return (f * phi).sum(-1)


class Actor(nn.Module):
    """π(s, g), in [-1, 1]."""

    def __init__(self, state_dim: int, action_dim: int, goal_dim: int) -> None:
        super().__init__()
        self.net = mlp(state_dim + goal_dim, 256, action_dim)
        self.net[-1].get_parameter("weight").data /= 10  # or the steep loss may saturate tanh from the start

    def forward(self, state: Tensor, goal: Tensor) -> Tensor:
        return self.net(torch.cat([state, goal], -1)).float().tanh()


class Normalizer(nn.Module):
    """Scales each input by the mean and variance of all that it has observed."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.count, self.mean, self.var = (nn.Buffer(torch.zeros(size, dtype=torch.float64)) for size in (1, dim, dim))

    def observe(self, values: np.ndarray) -> None:
        x = torch.as_tensor(values).to(self.mean)
        self.count.add_(len(x))
        share, shift = len(x) / self.count, x.mean(0) - self.mean
        self.var.lerp_(x.var(0, correction=0) + (1 - share) * shift**2, share)
        self.mean.add_(share * shift)

    def forward(self, x: Tensor) -> Tensor:
        floor = 0.01 * self.var.median() + 1e-12  # an input that hardly varies is mostly noise: do not magnify it
        return ((x - self.mean) * (self.var + floor).rsqrt()).float().clamp(-5, 5)


class Batch(NamedTuple):
    state: Tensor
    action: Tensor
    goal: Tensor
    reward: Tensor
    next_state: Tensor
    terminal: Tensor
    reward_range: Tensor  # the lowest and highest that a return can pay on average in a step
    goal_range: Tensor  # the same for the goal's reward alone: (-1, 0) on the robots
    next_goal: Tensor = torch.zeros(0)  # the goal as seen from the next state, once normalised


class HERBuffer:
    """A ring of steps. Each knows how many follow it in its episode, and is overwritten before they are."""

    def __init__(self, args: Args, reward_fn: RewardFn) -> None:
        self.args, self.capacity, self.reward_fn = args, args.buffer_size, reward_fn
        self.data: Arrays = {}
        self.added = 0
        self.best_reward = np.full(2, -np.inf)  # among the steps that went on, and those that ended their episode
        self.worst_reward, self.reward_range = 0.0, np.zeros(2, np.float32)

    def add(self, steps: Arrays) -> None:
        reward = self.reward_fn(steps["reached"], steps["goal"])
        np.maximum.at(self.best_reward, steps["terminated"].astype(int), reward)
        self.worst_reward = float(reward.min(initial=self.worst_reward))
        # What step() paid beyond the goal's reward, say for a crash, is due under any goal. If the goal changed
        # during the step, environments differ on which of the two they pay for.
        extras = steps["reward"] - reward, steps["reward"] - self.reward_fn(steps["reached"], steps["next_goal"])
        rows = {name: steps[name] for name in ("state", "action", "goal", "next_state", "reached", "steps_left")}
        rows["extra_reward"] = np.where(abs(extras[0]) <= abs(extras[1]), *extras)
        rows["end_reward"] = np.where(steps["terminated"], reward, np.inf)
        self.write(rows)

    def write(self, rows: Arrays) -> None:
        index = (self.added + np.arange(len(rows["state"]))) % self.capacity
        for name, values in rows.items():
            if name not in self.data:
                with explain("--buffer-size is too large"):
                    self.data[name] = np.zeros((self.capacity, *values.shape[1:]), values.dtype)
            self.data[name][index] = values
        self.added += len(index)

    def sample(self, size: int, rng: np.random.Generator) -> Batch:
        index = rng.integers(min(self.added, self.capacity), size=4 * size)
        future = (index + rng.integers(self.data["steps_left"][index] + 1)) % self.capacity
        doomed = lost(self.data, future)  # a fall is no goal to learn: start from where the step led instead
        goal = self.data["reached"][np.where(doomed, index, future)]
        # Until the robot finds the object, most of these goals were met before the step, and teach nothing.
        unmet = self.reward_fn(self.data["state"][index, -goal.shape[1] :], goal) < self.reward_fn(goal[:1], goal[:1])
        weight = np.select([lost(self.data, index), unmet | doomed], [0.03, 1], 0.1)
        chosen = rng.choice(len(index), size, p=weight / weight.sum())
        index, goal, desired = index[chosen], goal[chosen], self.data["goal"][index[chosen]]
        # Goals a little beyond the reached ones show what just misses, and lead on to what the task asks for.
        share = rng.random((size, 1)) ** 2 * ((rng.random((size, 1)) < self.args.jitter_prob) | doomed[chosen, None])
        goal = between(goal, np.roll(desired, 1, 0), share)  # toward another step's desired goal
        relabel = rng.random((size, 1)) < self.args.her_ratio
        return self.batch(index, np.where(relabel, goal, desired))

    def batch(self, index: np.ndarray, goal: np.ndarray) -> Batch:
        """These steps, as they would have gone with these goals. On the robots only the reward changes."""
        step = SimpleNamespace({name: values.take(index, 0) for name, values in self.data.items()})
        goal_reward = self.reward_fn(step.reached, goal)
        reward = (goal_reward + step.extra_reward).astype(np.float32)
        # If some rewards are seen only as an episode ends, success ends episodes here: so does reaching the new
        # goal, and reaching the old one does not. Any other end is a failure, under every goal.
        went_on, ended = self.best_reward
        success = went_on if ended > went_on else np.finfo(float).max
        terminal = (goal_reward > success) | (step.end_reward <= success)
        rate = np.where(terminal, reward * (1 - self.args.gamma), reward)  # a reward at an end is paid only once
        self.reward_range[:] = rate.min(initial=self.reward_range[0]), rate.max(initial=self.reward_range[1])
        goal_range = np.array([self.worst_reward, max(0, went_on, ended * (1 - self.args.gamma))], np.float32)
        arrays = step.state, step.action, goal, reward, step.next_state, terminal, self.reward_range.copy(), goal_range
        return Batch(*map(torch.from_numpy, arrays))


def ends_in_rotation(goal: Any) -> Any:
    """Whether a goal's last four numbers are a unit quaternion. For arrays and tensors."""
    return abs((goal[..., -4:] ** 2).sum(-1) ** 0.5 - 1) < 1e-4


def lost(steps: Arrays, index: np.ndarray) -> np.ndarray:
    """If goals are poses: whether the object is twice as far from its place as episodes start. Dropped, say."""
    if not ends_in_rotation(steps["goal"][0]):
        return np.zeros(len(index), bool)
    next_episode = (index + steps["steps_left"][index] + 1) % len(steps["goal"])  # a sample of first steps
    rows = np.stack([index, next_episode])
    offset = steps["state"][rows, -steps["goal"].shape[1] :] - steps["goal"][rows]
    distance, at_start = np.linalg.norm(offset[..., :-4], axis=-1)
    limit = 2 * np.quantile(at_start, 0.9)
    return (distance > limit) & (limit > 1e-4)  # a task that starts in place asks only for the rotation


def between(start: np.ndarray, end: np.ndarray, share: np.ndarray) -> np.ndarray:
    """The goals at this share of the way. If `start` and `end` both end in a unit quaternion, so do they."""
    goal = start + share * (end - start)
    turned = ends_in_rotation(start) & ends_in_rotation(end) & (share[:, 0] > 0)
    goal[turned, -4:] /= np.linalg.norm(goal[turned, -4:], axis=1, keepdims=True)
    return goal


def gap(state: Tensor, goal: Tensor) -> Tensor:
    """The goal, seen from the achieved goal that ends the state. A lesson about a gap holds wherever it recurs."""
    achieved, goal = state[..., -goal.shape[-1] :], goal.to(state)
    if goal.shape[-1] < 4:
        return goal - achieved
    # If the goal ends in a unit quaternion, the gap ends in the rotation that is left: goal x conjugate(achieved).
    (w, v), (aw, av) = goal[..., -4:].split([1, 3], -1), achieved[..., -4:].split([1, 3], -1)
    rotation = [w * aw + (v * av).sum(-1, keepdim=True), aw * v - w * av - torch.linalg.cross(v, av)]
    is_rotation = ends_in_rotation(achieved)[..., None]
    return torch.cat([(goal - achieved)[..., :-4], *rotation], -1).where(is_rotation, goal - achieved)


class Agent(nn.Module):
    def __init__(self, state_dim: int, action_dim: int, goal_dim: int, args: Args, critic: Any = Critic) -> None:
        super().__init__()
        self.args = args
        self.state_normalizer, self.goal_normalizer = Normalizer(state_dim), Normalizer(goal_dim)
        self.actor = Actor(state_dim, action_dim, goal_dim)
        self.critic = critic(state_dim, action_dim, goal_dim, args)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)

    def make_optimizer(self) -> Adam:
        weights = [p for p in self.parameters() if p.requires_grad]  # decay keeps them from memorising a few episodes
        return torch.optim.AdamW(weights, self.args.learning_rate, weight_decay=0.2, fused=True)

    def observe(self, steps: Arrays) -> None:
        kept = ~lost(steps, np.arange(len(steps["state"])))  # a fall would dwarf the distances that matter
        self.state_normalizer.observe(state := steps["state"][kept])
        for name in "goal", "reached":
            self.goal_normalizer.observe(gap(torch.as_tensor(state), torch.as_tensor(steps[name][kept])).numpy())

    def inputs(self, state: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        """A state and a goal, as the networks see them."""
        return self.state_normalizer(state), 1.5 * self.goal_normalizer(gap(state, goal))  # most gaps are small

    def normalize(self, batch: Batch) -> Batch:
        batch = Batch(*(x.to(self.state_normalizer.mean.device, non_blocking=True) for x in batch))
        # Rewards are mapped to [0, 1], so a new critic expects the worst and rises only where steps led somewhere.
        # An end takes all later steps' shift at once, so that every return changes alike.
        low, high = batch.goal_range
        shift, unit = torch.where(batch.terminal, low / (1 - self.args.gamma), low), high - low + (high == low)
        state, goal = self.inputs(batch.state, batch.goal)
        next_state, next_goal = self.inputs(batch.next_state, batch.goal)
        return batch._replace(
            state=state,
            next_state=next_state,
            goal=goal,
            next_goal=next_goal,
            reward=(batch.reward - shift) / unit,
            reward_range=(batch.reward_range - low) / unit,
        )

    @torch.no_grad()
    def act(self, state: np.ndarray, goal: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """The policy's actions; with `rng`, noisy ones."""
        # The target actor is an average of recent ones, and steadier than any of them.
        action = self.target_actor(*self.inputs(torch.as_tensor(state), torch.as_tensor(goal))).numpy()
        return (action + rng.normal(0, self.args.exploration_noise, action.shape)).clip(-1, 1) if rng else action

    def critic_loss(self, batch: Batch) -> Tensor:
        """Equation 3."""
        with torch.no_grad():
            next_action = self.target_actor(batch.next_state, batch.next_goal)
            next_action = (next_action + 0.2 * torch.randn_like(next_action)).clamp(-1, 1)  # blunts Q's false peaks
            next_q = self.target_critic(batch.next_state, next_action, batch.next_goal).float()
            target = batch.reward + self.args.gamma * ~batch.terminal * next_q
            target = target.clamp(*batch.reward_range / (1 - self.args.gamma))  # no return lies outside
        return (self.critic(batch.state, batch.action, batch.goal) - target).square().mean()

    def actor_loss(self, batch: Batch) -> Tensor:
        """Equation 4 on log Q, whose slope does not fade with the distance to the goal. asinh also bears Q ≤ 0."""
        before_tanh = self.actor.net(torch.cat([batch.state, batch.goal], -1)).float()
        q, horizon = self.critic(batch.state, before_tanh.tanh(), batch.goal).float(), 1 / (1 - self.args.gamma)
        # The action's own penalty has no slope where tanh saturates; the small second one pulls it back from there.
        penalty = self.args.action_l2 * before_tanh.tanh().square() + 1e-3 * before_tanh.square()
        return -horizon * torch.asinh(q / (0.15 * horizon)).mean() + penalty.mean()

    def update(self, batch: Batch, optimizer: Adam, count: int, each: Callable = map) -> dict[str, Tensor]:
        """The `count`-th gradient step, on a normalised batch."""
        optimizer.zero_grad()
        # `each` may run the two side by side, so a seed repeats only while at most one of them draws random numbers.
        losses, weights = [self.critic_loss, self.actor_loss], [self.critic.parameters(), self.actor.parameters()]
        critic_loss, actor_loss = each(partial(self.backward, batch), losses, weights)
        group = optimizer.param_groups[0]  # large steps find the skill, but are too rough for the last centimetre
        group["lr"] = group.setdefault("initial_lr", group["lr"]) / (1 + 2 * (count // self.args.decay_every))
        optimizer.step()
        if count % self.args.target_every == 0:
            move_toward(self.target_actor, self.actor, self.args.tau / 8)
            move_toward(self.target_critic, self.critic, self.args.tau)
        return {"qf1_loss": critic_loss, "actor_loss": actor_loss}

    def backward(self, batch: Batch, loss_fn: Callable, weights: Iterable[Tensor]) -> Tensor:
        """Takes a loss's gradient for these weights alone, so the actor's skips φ's backward pass."""
        with torch.autocast(batch.state.device.type, torch.bfloat16, enabled=self.args.precision == "bf16"):
            loss = loss_fn(batch)
        loss.backward(inputs=[weight for weight in weights if weight.requires_grad])
        return loss.detach().clone()  # CUDA graphs reuse their outputs


@torch.no_grad()
def move_toward(target: nn.Module, network: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), network.parameters(), strict=True):
        old.lerp_(new, tau)


# Environments and rollouts


def make_env(args: Args, **options: Any) -> gym.Env:
    """The environment, with a time limit and actions in [-1, 1]."""
    with contextlib.redirect_stderr(io.StringIO()):  # gymnasium_robotics prints a notice as it registers its ids
        # It compares mujoco's joint types with NumPy integers, which fails since mujoco 3.12; plain ints mend that.
        joint_types = SimpleNamespace({name: int(kind) for name, kind in mujoco.mjtJoint.__members__.items()})
        mujoco_utils.mujoco = SimpleNamespace(vars(mujoco), mjtJoint=joint_types)
    with explain(f"cannot make {args.env_id}"), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            env = gym.make(args.env_id, disable_env_checker=True, **options)
        except gym.error.Error:
            name = args.env_id.rpartition(":")[2]
            newest = {spec.name: spec.id for spec in sorted(gym.registry.values(), key=lambda spec: spec.version or 0)}
            guess = difflib.get_close_matches(name, newest.values(), n=1)
            if guess and guess != [name]:
                fail(f"{args.env_id} is unknown or out of date. Did you mean {args.env_id.replace(name, guess[0])}?")
            raise
    spaces = getattr(env.observation_space, "spaces", {})
    for key in ("observation", "achieved_goal", "desired_goal"):
        if key not in spaces or len(spaces[key].shape or ()) != 1 or not env.has_wrapper_attr("compute_reward"):
            fail(f"{args.env_id} is no goal environment like FetchPush-v4: it needs a flat {key!r} and compute_reward")
    if not (isinstance(box := env.action_space, gym.spaces.Box) and box.is_bounded() and len(box.shape) == 1):
        fail(f"{args.env_id} has actions {box}, but this method needs a flat, bounded Box")
    env = env if env.spec.max_episode_steps else gym.wrappers.TimeLimit(env, args.max_episode_steps)
    return gym.wrappers.RescaleAction(env, *np.array([-1, 1], box.dtype))


def make_envs(args: Args, count: int, render_mode: str | None = None) -> SyncVectorEnv:
    if not render_mode:
        return SyncVectorEnv([lambda: make_env(args)] * count)
    envs = SyncVectorEnv([lambda: make_env(args, render_mode=render_mode)] * count)
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    with explain("cannot render; without a display, install EGL (libegl1) or set MUJOCO_GL=osmesa"):
        envs.reset()
    return envs


def get_state(obs: Arrays) -> np.ndarray:
    """The achieved goal is part of the state: some environments leave it out of "observation"."""
    return np.concatenate([obs["observation"], obs["achieved_goal"]], -1, dtype=np.float32)


def rollout(envs: SyncVectorEnv, policy: Callable, rng: np.random.Generator, episodes: int) -> Arrays:
    """Plays whole episodes, one in each environment at a time, and returns their steps, episode after episode."""
    np.random.seed(rng.integers(2**32))  # for environments that use NumPy's global generator
    played: list[Arrays] = []
    while len(played) < episodes:
        obs, _ = envs.reset(seed=rng.integers(2**31, size=envs.num_envs).tolist())
        length, running, history = np.zeros(envs.num_envs, int), np.ones(envs.num_envs, bool), defaultdict(list)
        while running.any():  # what an environment does after its episode, the autoreset included, is cut off below
            step = {"state": get_state(obs), "goal": obs["desired_goal"]}
            step["action"] = policy(step["state"], step["goal"]).astype(np.float32)
            obs, step["reward"], step["terminated"], truncated, info = envs.step(step["action"])
            step |= {"next_state": get_state(obs), "reached": obs["achieved_goal"], "next_goal": obs["desired_goal"]}
            if broken := [name for name, x in step.items() if not np.isfinite(x).all()]:
                fail(f"the environment gave a non-finite {broken[0]}; any earlier checkpoint is kept")
            step["success"] = info.get("is_success", info.get("success", np.full(len(running), np.nan))).astype(float)
            for name, values in step.items():
                history[name].append(values)
            length += running
            running &= ~(step["terminated"] | truncated)
        stacked = {name: np.stack(values, 1) for name, values in history.items()}
        for i, end in enumerate(length):
            played.append({name: x[i, :end] for name, x in stacked.items()} | {"steps_left": np.arange(end)[::-1]})
    return {name: np.concatenate([episode[name] for episode in played[:episodes]]) for name in played[0]}


def explore(envs: SyncVectorEnv, agent: Agent, step: int) -> Arrays:
    """The round of episodes that starts at `step`. Random stream 1 is its own; updates have 2, and evaluation 3."""
    args, rng = agent.args, np.random.default_rng([agent.args.seed, step, 1])
    random_prob = args.random_action_prob if step >= args.learning_starts or args.init_from else 1
    detour_prob = 3 / envs.envs[0].spec.max_episode_steps

    def sometimes(prob: float, new: Any, old: Any) -> np.ndarray:
        return np.where(rng.random((envs.num_envs, 1)) < prob, new, old)

    def draw_action() -> np.ndarray:
        return sometimes(random_prob, rng.uniform(-1, 1, envs.action_space.shape), np.nan)

    detour, random_action = np.array(np.nan), draw_action()  # NaN where there is none

    def policy(state: np.ndarray, goal: np.ndarray) -> np.ndarray:
        nonlocal detour, random_action
        # Resting at a goal teaches little, and so does failing at a far one: now and then, head for a nearer one.
        nearer = between(state[:, -goal.shape[1] :], rng.permutation(goal), rng.uniform(0.2, 1, (len(goal), 1)))
        detour = sometimes(detour_prob, nearer, detour)
        action = agent.act(state, np.where(np.isnan(detour), goal, detour), rng)
        random_action = sometimes(0.3, draw_action(), random_action)  # held, so that it can lift what the robot grips
        return np.where(np.isnan(random_action), action, random_action)

    return rollout(envs, policy, rng, envs.num_envs)


def describe(steps: Arrays, reward_fn: RewardFn) -> dict[str, float]:
    last = steps["steps_left"] == 0
    start, end = steps["reached"][np.roll(last, 1)], steps["reached"][last]
    return {
        "charts/episodic_return": steps["reward"].sum() / last.sum(),
        "charts/episodic_length": len(last) / last.sum(),
        "charts/moved_rate": np.mean(reward_fn(end, start) < reward_fn(start, start)),  # rises before success does
    }


def evaluate(envs: SyncVectorEnv, agent: Agent, rng: np.random.Generator, episodes: int) -> dict[str, float]:
    steps = rollout(envs, agent.act, rng, episodes)
    success = steps["success"][steps["steps_left"] == 0].mean()  # counted at an episode's last step
    return {"eval/success_rate": float(success), "eval/eval_return": float(steps["reward"].sum() / episodes)}


class NoInfo(dict):
    """The `info` that compute_reward gets: reading it stops the run."""

    def refuse(self, *_: Any) -> NoReturn:
        fail("compute_reward reads `info`, which a relabelled goal has none of. Pay that part of the reward in step()")

    __getitem__ = __iter__ = __contains__ = get = items = values = refuse


def probe_reward(env: gym.Env, steps: Arrays) -> RewardFn:
    """The environment's reward for a batch of (achieved, desired) goals: in one call, if that gives the same."""
    compute_reward = env.get_wrapper_attr("compute_reward")
    if is_pen := getattr(env.unwrapped, "ignore_z_target_rotation", False):
        env.unwrapped.ignore_z_target_rotation = False  # type: ignore[attr-defined]

    def batched(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if is_pen:  # the Pen tasks ignore rotation about z, but get that wrong on a batch, so it is done here
            euler = rotations.quat2euler(achieved[..., 3:])
            euler[..., 2] = rotations.quat2euler(desired[..., 3:])[..., 2]
            achieved = np.concatenate([achieved[..., :3], rotations.euler2quat(euler)], -1)
        return np.asarray(compute_reward(achieved, desired, NoInfo()), float)

    def one_by_one(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return np.array([batched(*pair).item() for pair in zip(achieved, desired, strict=True)])

    reached, goal = steps["reached"][:300], steps["goal"][:300]
    achieved, desired = np.tile(reached, (3, 1)), np.concatenate([reached, np.roll(reached, -3, 0), goal])
    with explain("compute_reward(achieved_goal, desired_goal, info) failed"):
        expected = one_by_one(achieved, desired)
    with contextlib.suppress(Exception):
        np.testing.assert_allclose(batched(achieved, desired), expected, rtol=1e-6, strict=True)
        return batched
    return one_by_one


# Settings, saving and loading


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


@contextlib.contextmanager
def explain(problem: str) -> Iterator[None]:
    """Turns an exception into one line that starts with `problem`."""
    try:
        yield
    except Exception as error:
        fail(f"{problem}: {' '.join(str(error).split())[:300] or repr(error)}")


def resolve(args: Args, critic: Any = Critic, saved: dict[str, Any] | None = None) -> Args:
    """Fills in the defaults, or the `saved` settings of the run that is resumed, and checks them."""
    if saved:
        saved = dict.fromkeys(DEFAULTS) | saved  # a run that is older than one of these gets its default
        if saved.keys() != vars(args).keys():
            fail(f"{args.resume} has other settings than this script; resume it with the script named in its args.json")
        saved = saved | {"resume": args.resume, "run_dir": args.resume}
        # Only the command line tells a flag that is typed at its default, such as --no-track, from an omitted one.
        # None and "auto" ask for no value in particular, even when typed.
        typed = {re.sub("^--(no[-_])?|=.*", "", word).replace("-", "_") for word in sys.argv if word.startswith("--")}
        omitted = {name: (None, "auto") if {name, "resume"} <= typed else (getattr(Args, name),) for name in saved}
        given = {name: value for name, value in vars(args).items() if value not in (*omitted[name], saved[name])}
        for name in given.keys() - {"total_timesteps", "cuda", "capture_video", "track"}:
            fail(f"--resume keeps --{name.replace('_', '-')} {saved[name]}. To change it, start anew with --init-from")
        args = Args(**saved | given)
    is_hand = bool(re.search(r"\bHand(Reach|Manipulate)", args.env_id))
    defaults: dict[str, Any] = {name: pair[is_hand] for name, pair in DEFAULTS.items()}
    name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}")
    defaults |= {"hidden_dim": getattr(critic, "hidden_dim", 256), "run_dir": f"runs/{name}"}
    args = replace(args, **{name: value for name, value in defaults.items() if getattr(args, name) is None})
    args.cuda = args.cuda and torch.cuda.is_available()
    if args.precision == "auto":
        args.precision = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") and not args.cuda else "fp32"

    limits = {name: 1 for name in vars(args) if re.search("gamma|tau|_ratio|prob", name)} | {"batch_size": 2**20}
    limits |= dict.fromkeys(["num_envs", "num_threads", "hidden_dim", "latent_dim"], 4096)
    for name, value in vars(args).items():
        may_be_zero, limit = re.search("seed|starts|gamma|ratio|prob|noise|l2", name), limits.get(name, 2**32)
        if type(value) in (int, float) and not (0 < value <= limit or (value == 0 and may_be_zero)):
            fail(f"--{name.replace('_', '-')} is {value}, but must be in {'[' if may_be_zero else '('}0, {limit}]")
    if args.gamma == 1:
        fail("--gamma must be below 1, since a time limit does not end the return")
    if args.freeze_f + args.reset_f > bool(args.init_from):
        fail("--freeze-f and --reset-f need --init-from, and exclude each other")
    if not saved and any(Path(args.run_dir, name).exists() for name in ("checkpoint.pt", "model.pt", "progress.csv")):
        fail(f"{args.run_dir} already holds a run. Continue it with --resume, or choose another --run-dir")
    return args


def critic_name(critic: Any) -> str:
    return "Critic" if critic is Critic else f"{critic.__module__}:{critic.__name__}"


def make_agent(args: Args, env: gym.Env, critic: Any, model: dict[str, Any] | None) -> Agent:
    """A new agent, or one with the weights of a saved `model`."""
    obs = env.observation_space.sample()
    agent = Agent(len(get_state(obs)), env.action_space.shape[0], len(obs["desired_goal"]), args, critic)
    if model:
        ours, theirs = agent.state_dict(), model["agent"]
        if ours.keys() != theirs.keys() or critic_name(critic) != model["critic"]:
            fail(f"that model is from {model['script']}.py with the critic {model['critic']!r}; load it with the same")
        for name in (name for name in ours if ours[name].shape != theirs[name].shape):
            shapes = f"{name} is {list(theirs[name].shape)}, not {list(ours[name].shape)}"
            fail(f"that model has another shape ({shapes}); match its --env-id, --hidden-dim and --latent-dim")
        f = {name: weight for name, weight in agent.named_parameters() if ".f." in name}
        if (args.freeze_f or args.reset_f) and not f:
            fail("--freeze-f and --reset-f need a critic with an f, such as the bilinear one")
        agent.load_state_dict(theirs | f if args.reset_f and not args.resume else theirs)
        for weight in f.values() if args.freeze_f else []:
            weight.requires_grad_(False)
    return agent


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to the path that this yields: a run that is killed leaves the old file or the new one, never half."""
    with explain(f"cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        yield (draft := path.with_suffix(".tmp"))
        draft.replace(path)


def save(agent: Agent, critic: Any, optimizer: Adam, buffer: HERBuffer, steps: Arrays, rows: list[dict]) -> None:
    """All randomness is drawn from the seed and the step count, so there is none to save."""
    folder = Path(agent.args.run_dir)
    libraries = "torch", "numpy", "gymnasium", "gymnasium_robotics", "mujoco"
    versions = {name: str(sys.modules[name].__version__) for name in libraries}
    about = {"format": 1, "script": Path(__file__).stem, "critic": critic_name(critic), "versions": versions}
    model = about | {"args": vars(agent.args), "agent": agent.state_dict()}
    training = {
        "optimizer": optimizer.state_dict(),
        "buffer": {name: torch.from_numpy(x[: buffer.added]) for name, x in buffer.data.items()},
        "step": buffer.added,
        "rewards": [buffer.best_reward.tolist(), buffer.worst_reward, buffer.reward_range.tolist()],
        "steps": {name: torch.from_numpy(x) for name, x in steps.items()},  # played, and not yet in the buffer
        "rows": rows,
    }
    with replacing(folder / "checkpoint.pt") as path:  # first, since a resumed run writes the others again
        torch.save(model | training, path)
    with replacing(folder / "model.pt") as path:
        torch.save(model, path)
    with replacing(folder / "args.json") as path:
        path.write_text(json.dumps(vars(agent.args) | about, indent=2))
    with replacing(folder / "progress.csv") as path, path.open("w", newline="") as file:
        table = csv.DictWriter(file, dict.fromkeys(chain(["step", "updates", "seconds", "success_rate"], *rows)))
        table.writeheader()
        table.writerows(rows)


def load(path: Path) -> dict[str, Any]:
    with explain(f"{path} is missing or damaged; name the folder of a saved run"), zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch does not check the checksums
            raise ValueError("wrong checksum")
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if saved.get("format") != 1:
            raise ValueError("not in this script's format")
        return saved


def restore(checkpoint: dict[str, Any], buffer: HERBuffer) -> tuple[Arrays, list[dict]]:
    if stored := checkpoint.pop("buffer"):
        buffer.write({name: x.numpy() for name, x in stored.items()})
    buffer.added = checkpoint["step"]
    buffer.best_reward[:], buffer.worst_reward, buffer.reward_range[:] = checkpoint["rewards"]
    return {name: x.numpy() for name, x in checkpoint["steps"].items()}, checkpoint["rows"]


def set_up_torch(args: Args) -> None:
    torch.set_num_threads(args.num_threads)
    torch.manual_seed(args.seed)
    # Allowing bf16 hands fp32 products to oneDNN, up to twice as fast as MKL on AMD. Only with AMX would it round them.
    cpu = torch.cpu.get_capabilities()
    use_onednn = args.precision == "fp32" and cpu.get("avx512_bf16") and not cpu.get("amx_bf16")
    torch.backends.mkldnn.matmul.fp32_precision = "bf16" if use_onednn else "ieee"  # type: ignore[attr-defined]


def main(args: Args, critic: Any = Critic) -> Path:
    checkpoint = load(Path(args.resume, "checkpoint.pt")) if args.resume else {}
    args = resolve(args, critic, checkpoint.get("args"))
    folder = Path(args.run_dir)
    set_up_torch(args)

    envs, eval_envs = make_envs(args, args.num_envs), make_envs(args, args.num_envs)
    model = checkpoint or (load(Path(args.init_from, "model.pt")) if args.init_from else None)
    agent = make_agent(args, envs.envs[0], critic, model)
    player = copy.deepcopy(agent)  # acts on the CPU, with weights that hold still while the agent learns
    optimizer = agent.to("cuda" if args.cuda else "cpu").make_optimizer()
    for name in ("critic_loss", "actor_loss") if args.compile else ():
        setattr(agent, name, torch.compile(getattr(agent, name), mode="reduce-overhead"))
    # After Adam, which imports triton: that import crashes once Mesa's renderer is loaded.
    video_envs = make_envs(args, 1, "rgb_array_list") if args.capture_video else None

    steps, rows = explore(envs, player, 0), list[dict]()
    buffer = HERBuffer(args, probe_reward(make_env(args), steps))
    if len(steps["state"]) > args.buffer_size:
        fail(f"--buffer-size must hold one round of {args.num_envs} episodes: at least {len(steps['state'])} steps")
    if checkpoint:
        optimizer.load_state_dict(checkpoint["optimizer"])
        steps, rows = restore(checkpoint, buffer)
    step, updates, logs = buffer.added, rows[-1]["updates"] if rows else 0, defaultdict(list)
    start = time.perf_counter() - (rows[-1]["seconds"] if rows else 0)

    with contextlib.ExitStack() as stack:
        if args.track:
            with explain("--track needs `pip install wandb` and `wandb login`"):
                names = {"project": args.wandb_project_name, "entity": args.wandb_entity, "name": folder.name}
                stack.enter_context(wandb.init(**names, config=vars(args), sync_tensorboard=True))
        save(agent, critic, optimizer, buffer, steps, rows)
        writer = stack.enter_context(SummaryWriter(folder, purge_step=step + 1 if checkpoint else None))
        settings = "".join(f"|{name}|{value}|\n" for name, value in vars(args).items())
        writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{settings}")
        bar = stack.enter_context(tqdm(total=args.total_timesteps, initial=step, unit="step", mininterval=1))
        # Physics and torch both release the GIL. Left alone, each new thread's torch would use every core.
        threads = ThreadPoolExecutor(initializer=torch.set_num_threads, initargs=(args.num_threads,), max_workers=3)
        stack.enter_context(threads)  # one for the next round, and one for each gradient
        # Not for another critic: with dropout, say, both gradients would race for torch's random numbers.
        side_by_side = os.process_cpu_count() > 1 and critic is Critic and not (args.cuda or args.compile)

        while step < args.total_timesteps:
            buffer.add(steps)
            agent.observe(steps)
            previous_step, step = step, buffer.added
            scalars = describe(steps, buffer.reward_fn)

            # The next round is played while this one is learned from.
            player.load_state_dict(agent.state_dict())
            next_steps = threads.submit(explore, envs, player, step)
            rng, losses = np.random.default_rng([args.seed, step, 2]), dict[str, Tensor]()
            torch.manual_seed(rng.integers(2**32))
            while updates + 1 <= (step - args.learning_starts) * args.updates_per_step:
                updates += 1
                if args.compile:  # or the actor's CUDA graph would overwrite the critic's gradient
                    torch.compiler.cudagraph_mark_step_begin()
                batch = agent.normalize(buffer.sample(args.batch_size, rng))
                losses |= agent.update(batch, optimizer, updates, threads.map if side_by_side else map)
            if not all(x.isfinite().all() for x in [*losses.values(), *agent.parameters()]):
                fail(f"the loss is not finite at step {step}; the last checkpoint is kept. Lower --learning-rate")
            steps = next_steps.result()
            for tag, value in (scalars | {f"losses/{name}": loss.item() for name, loss in losses.items()}).items():
                logs[tag].append(value)
            bar.update(min(step, args.total_timesteps) - bar.n)

            if step // args.eval_every > previous_step // args.eval_every or step >= args.total_timesteps:
                player.load_state_dict(agent.state_dict())
                rng = np.random.default_rng([args.seed, step, 3])
                scalars = evaluate(eval_envs, player, rng, args.eval_episodes)
                scalars |= {tag: float(np.mean(logs.pop(tag))) for tag in sorted(logs)}
                if video_envs:
                    rollout(video_envs, player.act, rng, 1)
                    imageio.mimwrite(folder / f"video-{step}.mp4", video_envs.render()[0], fps=25)
                row = {"step": step, "updates": updates, "seconds": round(time.perf_counter() - start, 3)}
                rows.append(row | {tag.partition("/")[2]: value for tag, value in scalars.items()})
                for tag, value in (scalars | {"charts/SPS": step / row["seconds"]}).items():
                    writer.add_scalar(tag, value, step)
                writer.flush()
                save(agent, critic, optimizer, buffer, steps, rows)
                bar.set_postfix(success=rows[-1]["success_rate"])
    print(f"Success rate {rows[-1]['success_rate']:.2f} after {step} steps. Saved in {folder}")
    return folder


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except KeyboardInterrupt:
        sys.exit("Interrupted. --resume with the run's folder continues from its last checkpoint.")
