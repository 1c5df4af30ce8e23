"""sb3-contrib's TQC + HER on FetchPush, with the RL Baselines3 Zoo's settings: `python -m benchmark.tqc --help`."""

import time

import gymnasium as gym
import numpy as np
import torch
import tyro
from sb3_contrib import TQC
from stable_baselines3 import HerReplayBuffer

import bvn_tasks  # noqa: F401  (it mends the robots for today's mujoco)


def main(total_timesteps: int = 200_000, eval_every: int = 5000, eval_episodes: int = 50, seed: int = 11) -> None:
    """Trains on one thread, and prints a CSV row at each evaluation."""
    torch.set_num_threads(1)
    env, eval_env = gym.make("FetchPush-v4"), gym.make("FetchPush-v4")
    settings = {"batch_size": 2048, "gamma": 0.95, "learning_rate": 1e-3, "tau": 0.05, "device": "cpu", "seed": seed}
    networks = {"net_arch": [512] * 3, "n_critics": 2}
    model = TQC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, policy_kwargs=networks, **settings)

    def succeeds() -> bool:
        obs, truncated = eval_env.reset()[0], False
        while not truncated:
            obs, _, _, truncated, info = eval_env.step(model.predict(obs, deterministic=True)[0])
        return info["is_success"]

    eval_env.reset(seed=seed)
    print("step,seconds,success_rate")
    start = time.perf_counter()
    while model.num_timesteps < total_timesteps:
        model.learn(eval_every, reset_num_timesteps=False)
        success = np.mean([succeeds() for _ in range(eval_episodes)])
        print(f"{model.num_timesteps},{time.perf_counter() - start:.0f},{success:.2f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
