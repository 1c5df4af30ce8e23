"""The paper's goal splits and its bin, box and drawer tasks: `gym.make("bvn_tasks:FetchBinPick-v0")`."""

from itertools import product
from types import SimpleNamespace

import gymnasium as gym
import mujoco
from gymnasium_robotics.utils import mujoco_utils

# gymnasium_robotics compares mujoco's joint types with NumPy integers, which fails since mujoco 3.12.
_joint_types = SimpleNamespace({name: int(kind) for name, kind in mujoco.mjtJoint.__members__.items()})
mujoco_utils.mujoco = SimpleNamespace(vars(mujoco), mjtJoint=_joint_types)

SPLIT_TASKS, PARTS = ("Reach", "Push", "PickAndPlace", "Slide"), ("Left", "Right", "Near", "Far")
EXTENSION_TASKS = "BinPick", "BinPlace", "BoxOpen", "BoxClose", "DrawerOpen", "DrawerClose"

for _task, _part in product(SPLIT_TASKS, PARTS):
    gym.register(f"Fetch{_task}{_part}-v0", f"bvn_tasks.splits:{_task}", max_episode_steps=50, kwargs={"part": _part})
for _task in EXTENSION_TASKS:
    gym.register(f"Fetch{_task}-v0", f"bvn_tasks.extension:{_task}", max_episode_steps=50)
