"""Fetch tasks whose goals come from one part of the goal region (the paper's section 5.2)."""

from typing import Any

import numpy as np
from gymnasium.utils import EzPickle
from gymnasium_robotics.envs.fetch.fetch_env import MujocoFetchEnv
from gymnasium_robotics.envs.fetch.pick_and_place import MujocoFetchPickAndPlaceEnv
from gymnasium_robotics.envs.fetch.push import MujocoFetchPushEnv
from gymnasium_robotics.envs.fetch.reach import MujocoFetchReachEnv
from gymnasium_robotics.envs.fetch.slide import MujocoFetchSlideEnv

from bvn_tasks import PARTS


class GoalSplit(MujocoFetchEnv):
    near_radius: float

    def __init__(self, part: str, **kwargs: Any) -> None:
        if part not in PARTS:
            raise ValueError(f"part is {part!r}, but must be one of {PARTS}")
        self.part = part
        super().__init__(**kwargs)
        EzPickle.__init__(self, part, **kwargs)

    def _sample_goal(self) -> np.ndarray:
        center = self.initial_gripper_xpos + self.target_offset
        if self.has_object:
            center[2] = self.height_offset
        while True:
            goal = super()._sample_goal()
            side = "Left" if goal[1] > center[1] else "Right"  # the robot faces along x
            ring = "Near" if np.linalg.norm(goal - center) < self.near_radius else "Far"
            if self.part in (side, ring):
                return goal


class Reach(GoalSplit, MujocoFetchReachEnv):
    near_radius = 0.10


class Push(GoalSplit, MujocoFetchPushEnv):
    near_radius = 0.15


class PickAndPlace(GoalSplit, MujocoFetchPickAndPlaceEnv):
    near_radius = 0.20


class Slide(GoalSplit, MujocoFetchSlideEnv):
    near_radius = 0.20
