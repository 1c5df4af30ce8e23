"""A point on a plane, in the many forms that people's own environments take: `point_envs:<Name>-v0`."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict


class Point(gym.Env):
    """Observes its position, a clock and a number that names the episode. Positions are multiplied by `scale`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}

    def __init__(self, low=-1.0, high=1.0, scale=1.0, pays="minus", quirks=(), render_mode=None):
        self.scale, self.pays, self.quirks, self.render_mode = scale, pays, quirks, render_mode
        self.action_space = Box(low, high, (2,), np.float32)
        sizes = {"observation": 4, "achieved_goal": 2, "desired_goal": 2}
        self.observation_space = Dict({key: Box(-np.inf, np.inf, (size,), float) for key, size in sizes.items()})
        self.total_steps = 0

    def distance(self, achieved, desired):
        return np.linalg.norm(achieved - desired, axis=None if "unbatched" in self.quirks else -1) / self.scale

    def compute_reward(self, achieved, desired, info):
        distance = self.distance(achieved, desired)
        if "reads_info" in self.quirks:
            distance = distance + info.get("effort", 0)
        if "asymmetric" in self.quirks:
            distance = distance + (achieved[..., 0] > desired[..., 0])
        return {"minus": (distance < 0.2) - 1.0, "plus": (distance < 0.2) + 0.0, "dense": -distance}[self.pays]

    def observe(self):
        observation = np.array([*self.position * self.scale, self.clock, self.name])
        return {"observation": observation, "achieved_goal": observation[:2].copy(), "desired_goal": self.goal.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = np.random if "global_rng" in self.quirks else self.np_random
        self.position, self.goal = rng.uniform(-1, 1, 2), rng.uniform(-1, 1, 2) * self.scale
        self.clock, self.name = 0, rng.random()
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        low, high = self.action_space.low, self.action_space.high
        self.position = self.position + 0.3 * (2 * (action - low) / (high - low) - 1)
        self.clock, self.total_steps = self.clock + 1, self.total_steps + 1
        if "nan" in self.quirks and self.total_steps > 45:
            self.position *= np.nan
        achieved = self.position * self.scale
        success = self.distance(achieved, self.goal) < 0.2
        crash = "crashes" in self.quirks and abs(self.position).max() > 1
        reward = self.compute_reward(achieved, self.goal, {}) - 5 * crash
        if "moving_goal" in self.quirks:
            self.goal = self.np_random.uniform(-1, 1, 2)
        terminated = bool(crash or ("ends_on_success" in self.quirks and success))
        return self.observe(), float(reward), terminated, False, {"is_success": success}

    def render(self):
        return np.full((32, 32, 3), 10 * self.clock, np.uint8)


VARIANTS = {
    "Point": {},
    "Offset": {"low": 10.0, "high": 50.0},
    "Huge": {"scale": 1e4},
    "Tiny": {"scale": 1e-4},
    "Plus": {"pays": "plus"},
    "Dense": {"pays": "dense"},
    "EndsOnSuccess": {"quirks": ["ends_on_success"]},
    "PlusEndsOnSuccess": {"pays": "plus", "quirks": ["ends_on_success"]},
    "DenseEndsBothWays": {"pays": "dense", "quirks": ["ends_on_success", "crashes"]},
    "Crashes": {"quirks": ["crashes"]},
    "Unbatched": {"quirks": ["unbatched"]},
    "Asymmetric": {"pays": "dense", "quirks": ["asymmetric"]},
    "MovingGoal": {"quirks": ["moving_goal"]},
    "GlobalRng": {"quirks": ["global_rng"]},
    "ReadsInfo": {"quirks": ["reads_info"]},
    "Nan": {"quirks": ["nan"]},
}
for name, kwargs in VARIANTS.items():
    gym.register(f"{name}-v0", Point, max_episode_steps=10, kwargs=kwargs)
gym.register("Endless-v0", Point)
