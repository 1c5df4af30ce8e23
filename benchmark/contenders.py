"""One learner on one case. For each line on stdin it trains one round, and answers with the seconds that took.

SBX needs Python 3.14, so each contender imports only what it needs.
"""

import contextlib
import importlib
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def peak_megabytes() -> float:
    """This process's own: getrusage's peak starts at its parent's."""
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


class Gate:
    """Call it between rounds."""

    def __init__(self) -> None:
        self.start, self.out = time.perf_counter(), sys.stdout

    def __call__(self) -> None:
        answer = {"seconds": time.perf_counter() - self.start, "megabytes": peak_megabytes()}
        print(json.dumps(answer), file=self.out, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self.start = time.perf_counter()


def ours(precision: str, case: dict[str, Any], gate: Callable[[], None]) -> None:
    """The script's own `main`, held at the start of each round."""
    script: Any = importlib.import_module(f"{case['algorithm']}_her_bvn")
    add = script.HERBuffer.add

    def gated_add(*arguments: Any) -> None:
        gate()
        add(*arguments)

    script.HERBuffer.add = gated_add
    settings = {name: case[name] for name in ("env_id", "num_envs", "batch_size", "updates_per_step")}
    settings |= {"learning_starts": case["num_envs"] * case["episode_steps"], "eval_every": 10**9}
    with tempfile.TemporaryDirectory() as folder:
        script.main(script.Args(**settings, precision=precision, cuda=False, run_dir=folder))


def peer(library: str, case: dict[str, Any], gate: Callable[[], None]) -> None:
    """The same rounds: whole episodes, and then all their updates in one call, which suits SBX best."""
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.env_util import make_vec_env

    import bvn_tasks  # noqa: F401  (it mends the robots for today's mujoco)

    algorithm, steps = case["algorithm"].upper(), case["num_envs"] * case["episode_steps"]
    options: dict[str, Any] = {"policy_kwargs": {"net_arch": [256] * 3}}
    if library == "sbx" and algorithm == "DDPG":  # SBX's DDPG refuses goals; this TD3 does the same work
        algorithm, options["policy_delay"], options["policy_kwargs"]["n_critics"] = "TD3", 1, 1
    model = getattr(importlib.import_module(library), algorithm)(
        "MultiInputPolicy",
        make_vec_env(case["env_id"], case["num_envs"], seed=1),
        replay_buffer_class=HerReplayBuffer,
        batch_size=case["batch_size"],
        learning_starts=steps,
        train_freq=case["episode_steps"],
        gradient_steps=round(steps * case["updates_per_step"]),
        device="cpu",
        **options,
    )
    while True:
        gate()
        model.learn(steps, reset_num_timesteps=False)


CONTENDERS = {
    "ours": (ours, "auto"),
    "ours fp32": (ours, "fp32"),
    "SB3": (peer, "stable_baselines3"),
    "SBX": (peer, "sbx"),
}

if __name__ == "__main__":
    (run, variant), case, gate = CONTENDERS[sys.argv[1]], json.loads(sys.argv[2]), Gate()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: case["cores"]])  # before any library counts them
    with contextlib.redirect_stdout(sys.stderr):
        run(variant, case, gate)
