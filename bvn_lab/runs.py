"""Finds scripts and critics by name, and rebuilds a run's agent. What a run folder names is imported only if it is
this project's own; anything else, the user must name."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from bvn_lab.critics import CRITICS
from ddpg_her_bvn import critic_name, explain, fail, load

SCRIPTS = "ddpg_her_bvn", "ddpg_her_mlp", "td3_her_bvn", "sac_her_bvn", "ddpg_her_bvn_plus"


def find_script(name: str) -> ModuleType:
    with explain(f"{name} is not one of {', '.join(SCRIPTS)} or a fork of one in this folder"):
        script = importlib.import_module(name.removesuffix(".py"))
        script.Args, script.Agent, script.main  # noqa: B018
    return script


def find_critic(script: Any, name: str | None) -> Any:
    """One of CRITICS, or `module:Class`; with no name, the script's own."""
    if name is None:
        return script.Critic
    if name not in CRITICS:
        with explain(f"the critic {name!r} is not one of {', '.join(CRITICS)} or an importable module:Class"):
            return pkgutil.resolve_name(name, strict=True)
    # A script's run with the critic that it has anyway should be that script's own, to resume and to compare.
    return script.Critic if inspect.getsource(CRITICS[name]) == inspect.getsource(script.Critic) else CRITICS[name]


def short_critic_name(recorded: str) -> str:
    """A critic's key in CRITICS, from the name that a run records; other names stay as they are."""
    keys = {f"{critic.__module__}:{critic.__name__}": key for key, critic in CRITICS.items()}
    return keys.get(recorded, recorded)


@dataclass
class Code:
    """The user's own code that a run needs."""

    env_id: str | None = None
    """another task than the run's, or the run's own `module:Id`"""
    script: str | None = None
    """the module of the fork that made the run"""
    critic: str | None = None
    """the run's critic, as `module:Class`, if it is your own"""


@dataclass
class Run:
    script: Any
    critic: Any
    saved: dict[str, Any]
    env: gym.Env
    agent: Any


def open_run(path: Path, code: Code) -> Run:
    """`path` is a model.pt or a checkpoint.pt."""
    saved = load(path)

    def unless_foreign(flag: str, value: str, is_ours: bool) -> str:
        if not is_ours:
            fail(f"{path.parent} needs code from outside this project. If you trust it, pass --{flag} {value}")
        return value

    script = find_script(code.script or unless_foreign("script", saved["script"], saved["script"] in SCRIPTS))
    env_id, name = saved["args"]["env_id"], short_critic_name(saved["critic"])
    env_id = code.env_id or unless_foreign("env-id", env_id, env_id.rpartition(":")[0] in ("", "bvn_tasks"))
    own = name == critic_name(CRITICS["bvn"])
    critic = find_critic(script, code.critic or (None if own else unless_foreign("critic", name, name in CRITICS)))
    if saved["critic"] == f"__main__:{critic.__name__}":  # it was defined in the file that was run
        saved["critic"] = script.critic_name(critic)
    with explain(f"{path.parent} was not made by {script.__name__}"):
        args = replace(script.Args(**saved["args"]), env_id=env_id, cuda=False, freeze_f=False, reset_f=False)
    env = script.make_env(args)
    return Run(script, critic, saved, env, script.make_agent(args, env, critic, saved))


def load_policy(run_dir: str | Path, **code: str) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    """From an observation, or a batch of them, to the action in the environment's own range. See `Code`."""
    run = open_run(Path(run_dir, "model.pt"), Code(**code))
    rescale = run.env.get_wrapper_attr("action")
    return lambda obs: rescale(run.agent.act(run.script.get_state(obs), obs["desired_goal"]))
