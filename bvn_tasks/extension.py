"""The Fetch extension: where things start, and where they must go. The tasks follow Ge Yang's gym-fetch."""

from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np
from gymnasium_robotics.envs.fetch.pick_and_place import MujocoFetchPickAndPlaceEnv
from gymnasium_robotics.utils.mujoco_utils import MujocoModelNames

from bvn_tasks import scenes
from bvn_tasks.scenes import TABLE_TOP


class ContainerTask(MujocoFetchPickAndPlaceEnv):
    """PickAndPlace with a container. The moved thing (cube, lid or handle) is the site "object0"."""

    furnish: Callable[[mujoco.MjSpec], None]
    container_height: float  # of the centre of a bin's or box's floor
    rest_height: float  # of the moved thing, on the table
    goal_offset: np.ndarray | None = None  # from the container, for a goal that follows it

    def arrange(self) -> bool:
        """Places the container and the moved thing, and says whether that is a start of this task."""
        raise NotImplementedError

    def _env_setup(self, initial_qpos: dict[str, Any]) -> None:
        spec = scenes.empty_table(self.fullpath)
        self.furnish(spec)
        spec.visual.global_.offwidth, spec.visual.global_.offheight = self.width, self.height
        self.model = spec.compile()
        self.data, self._model_names = mujoco.MjData(self.model), MujocoModelNames(self.model)
        super()._env_setup({name: value for name, value in initial_qpos.items() if name.startswith("robot")})
        self.height_offset = self.rest_height

    def _reset_sim(self) -> bool:
        """Called until it returns True."""
        mujoco.mj_resetData(self.model, self.data)
        self.data.time, self.data.qpos, self.goal_offset = self.initial_time, self.initial_qpos, None
        if not self.arrange():
            return False
        mujoco.mj_forward(self.model, self.data)
        roots = self.model.body_rootid[self.model.geom_bodyid[self.data.contact.geom]]
        has_robot = (roots == self.model.body("robot0:base_link").id).any(1)
        has_thing = (roots >= self.model.body("container").id).any(1)
        return not (has_thing & (has_robot | (self.data.contact.dist < -1e-4))).any()

    def _step_callback(self) -> None:
        if self.goal_offset is not None:
            self.goal = self.container + self.goal_offset

    @property
    def container(self) -> np.ndarray:
        return self.data.joint("container:joint").qpos[:3].copy()

    def place(self, name: str, position: np.ndarray) -> None:
        self.data.joint(f"{name}:joint").qpos = (*position, 1, 0, 0, 0)

    def near_gripper(self, height: float, at_least: float = 0.0) -> np.ndarray:
        while np.linalg.norm(offset := self.np_random.uniform(-0.15, 0.15, 2)) < at_least:
            pass
        return np.array([*self.initial_gripper_xpos[:2] + offset, height])

    def place_container(self) -> None:
        self.place("container", self.near_gripper(self.container_height, at_least=0.1))

    def is_clear_of_container(self, position: np.ndarray) -> bool:
        return bool(np.linalg.norm((position - self.container)[:2]) >= 0.2)

    def arrange_apart(self) -> bool:
        self.place_container()
        self.place("object0", position := self.near_gripper(self.rest_height))
        return self.is_clear_of_container(position)

    def follow_container(self, *offset: float) -> np.ndarray:
        self.goal_offset = np.array(offset)
        return self.container + self.goal_offset


class Bin(ContainerTask):
    furnish = staticmethod(scenes.add_bin)
    container_height, rest_height = TABLE_TOP + 0.0125, TABLE_TOP + 0.025

    def _get_obs(self) -> dict[str, np.ndarray]:
        obs = super()._get_obs()
        return obs | {"observation": np.concatenate([obs["observation"], self.container])}


class BinPick(Bin):
    def arrange(self) -> bool:
        self.place_container()
        offset = self.np_random.uniform(-0.08, 0.08, 2)
        self.place("object0", self.container + (*offset, 0.03))
        return bool(np.linalg.norm(offset) <= 0.08)


class BinPlace(Bin):
    arrange = ContainerTask.arrange_apart

    def _sample_goal(self) -> np.ndarray:
        if self.np_random.random() < 0.5:
            return self.follow_container(*self.np_random.uniform(-0.08, 0.08, 2), 0.02)
        return self.near_gripper(self.rest_height + self.np_random.uniform(0, 0.25))


class Box(ContainerTask):
    furnish = staticmethod(scenes.add_box)
    container_height, rest_height = TABLE_TOP + 0.005, TABLE_TOP + 0.01
    lid_offset = (0, 0, 0.095)


class BoxOpen(Box):
    def arrange(self) -> bool:
        self.place_container()
        self.place("object0", self.container + self.lid_offset)
        return True

    def _sample_goal(self) -> np.ndarray:
        while not self.is_clear_of_container(goal := super()._sample_goal()):
            pass
        return goal


class BoxClose(Box):
    arrange = ContainerTask.arrange_apart

    def _sample_goal(self) -> np.ndarray:
        return self.follow_container(*self.lid_offset)


class Drawer(ContainerTask):
    furnish = staticmethod(scenes.add_drawer)
    rest_height = TABLE_TOP + 0.135
    start: float
    end: float  # how far the drawer is out

    def arrange(self) -> bool:
        # To the robot's left, where the handle's whole travel is within reach and clear of the gripper.
        offset = self.np_random.uniform((-0.1, 0.40), (0.1, 0.44))
        self.place("container", np.array([*self.initial_gripper_xpos[:2] + offset, TABLE_TOP]))
        self.data.joint("object0:joint").qpos = self.start
        return True

    def _sample_goal(self) -> np.ndarray:
        return self.follow_container(0, scenes.HANDLE[1] - self.end, self.rest_height - TABLE_TOP)


class DrawerOpen(Drawer):
    start, end = 0.0, 0.2


class DrawerClose(Drawer):
    start, end = 0.2, 0.0
