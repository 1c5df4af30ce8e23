import csv
import os
import sys
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).parents[1]
SCRIPTS = ["ddpg_her_bvn", "ddpg_her_mlp", "td3_her_bvn", "sac_her_bvn", "ddpg_her_bvn_plus"]
ENVIRON = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
TINY = {
    "env_id": "point_envs:Point-v0",
    "total_timesteps": 120,
    "target_every": 10,  # so that the targets move in so short a run
    "num_envs": 2,
    "learning_starts": 20,
    "updates_per_step": 0.2,
    "batch_size": 16,
    "hidden_dim": 16,
    "eval_every": 40,
    "eval_episodes": 3,
    "cuda": False,
}


def train(script, folder, critic=None, **settings):
    return script.main(script.Args(**TINY | {"run_dir": str(folder)} | settings), critic or script.Critic)


def flags(**settings):
    words = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        words += [f"--{name}"] if value is True else [f"--no-{name}"] if value is False else [f"--{name}", str(value)]
    return words


def command(script, **settings):
    return [sys.executable, script.__file__, *flags(**settings)]


def rows(folder):
    """progress.csv, timings aside."""
    with open(folder / "progress.csv") as file:
        return [{name: value for name, value in row.items() if name != "seconds"} for row in csv.DictReader(file)]


def weights(folder):
    return torch.load(folder / "model.pt", weights_only=True)["agent"]


def assert_same_weights(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)


def new_agent(script, **settings):
    """For 5 state, 2 action and 3 goal dimensions."""
    torch.manual_seed(0)
    return script.Agent(5, 2, 3, script.resolve(script.Args(cuda=False, precision="fp32", **settings)))


def random_batch(script, size=64):
    state, next_state, goal = torch.randn(size, 5), torch.randn(size, 5), torch.randn(size, 3)
    reward, terminal = -(torch.rand(size) < 0.5).float(), torch.rand(size) < 0.3
    ranges = torch.tensor([[-1.0, 0]] * 2)
    batch = script.Batch(state, torch.rand(size, 2) * 2 - 1, goal, reward, next_state, terminal, *ranges)
    return batch._replace(next_goal=goal) if "next_goal" in batch._fields else batch


def numbered_episode(number, length):
    """State, achieved goal and desired goal are all (episode, time); the desired goal's time is -1."""
    now = np.array([(number, t) for t in range(length)], float)
    goal = now * (1, 0) - (0, 1)
    steps = {"state": now, "action": now, "next_state": now + (0, 1), "reached": now + (0, 1)}
    steps |= {"goal": goal, "next_goal": goal, "reward": np.full(length, -1.0), "terminated": np.zeros(length, bool)}
    return steps | {"steps_left": np.arange(length)[::-1]}


def exact_match(achieved, desired):
    return (achieved == desired).all(-1) - 1.0


def random_steps(script, args, episodes, seed=0):
    """An environment, and episodes of random actions in it."""
    envs, rng = script.make_envs(args, args.num_envs), np.random.default_rng(seed)
    steps = script.rollout(envs, lambda *_: rng.uniform(-1, 1, envs.action_space.shape), rng, episodes)
    return script.make_env(args), steps
