"""Plays a saved model."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import tyro
from tqdm import trange
lazy import imageio

from bvn_lab.runs import Code, open_run
from ddpg_her_bvn import explain, fail


def enjoy(
    run_dir: Path,
    /,
    episodes: int = 10,
    show: Literal["window", "nothing"] = "window",
    video: Path | None = None,
    seed: int = 0,
    code: tyro.conf.OmitArgPrefixes[Code] = Code(),  # noqa: B008
) -> float:
    """Play a saved model, and print its success rate.

    Args:
        run_dir: the run's folder
        episodes: how many to play
        show: what to show, unless there is a --video
        video: write this .mp4 file instead of opening a window
        seed: decides the starts and goals
    """
    if episodes < 1 or seed < 0:
        fail("--episodes must be at least 1, and --seed at least 0")
    if video and video.suffix != ".mp4":
        fail(f"--video is {video}, but must end in .mp4")
    mode = "rgb_array_list" if video else "human" if show == "window" else None
    if mode == "human" and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        fail("there is no display for a window. Pass --video FILE.mp4 or --show nothing")
    torch.set_num_threads(1)
    run, rng, results = open_run(run_dir / "model.pt", code), np.random.default_rng(seed), []
    with contextlib.ExitStack() as stack:
        envs = stack.enter_context(contextlib.closing(run.script.make_envs(run.agent.args, 1, mode)))
        with explain(f"cannot write {video}"):
            film = stack.enter_context(imageio.get_writer(video, fps=25)) if video else None
        for _ in trange(episodes, unit="episode"):
            results.append(run.script.evaluate(envs, run.agent, rng, 1)["eval/success_rate"])
            for frame in envs.render()[0] if video else ():
                film.append_data(frame)
    print(f"Success rate {np.mean(results):.2f} in {episodes} episodes of {run.agent.args.env_id}")
    return float(np.mean(results))
