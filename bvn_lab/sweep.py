"""A grid of runs."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import tyro

from bvn_lab.jobs import Job, Launcher, pairs, stop_if_any
from ddpg_her_bvn import fail

TEXT_FLAGS = "init-from", "exp-name", "wandb-project-name", "wandb-entity"  # a comma in these is just a comma


def flag_grid(flags: Sequence[str]) -> list[dict[str, str]]:
    choices = defaultdict[str, list[str]](list)
    for name, value in pairs(flags):
        if (name := name.replace("_", "-")) in ("env-id", "seed", "run-dir", "resume"):
            fail(f"{name} is not for --flags: use --env-ids, --seeds and --out")
        choices[name] += [value] if name in TEXT_FLAGS else value.split(",")
    return [dict(zip(choices, values, strict=True)) for values in product(*map(dict.fromkeys, choices.values()))]


def folder_name(text: str) -> str:
    """Safe as a folder's name, and different for different texts."""
    safe = re.sub(r"[^\w.,=-]", "_", text)[:100]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def make_job(out: Path, script: str, critic: str | None, env_id: str, seed: int, settings: dict[str, str]) -> Job:
    # The length is no part of the name, so that a longer sweep extends the runs of a shorter one.
    named = sorted(f"{name}={value}" for name, value in settings.items() if name != "total-timesteps")
    arm = ",".join([script.removesuffix(".py"), *([critic] if critic else []), *named])
    folder = out / folder_name(env_id) / folder_name(arm) / f"seed{seed}"
    return Job(script, critic, {"env-id": env_id, "seed": str(seed)} | settings, folder)


def sweep(
    env_ids: tuple[str, ...],
    scripts: tuple[str, ...] = ("ddpg_her_bvn",),
    critics: tuple[str, ...] = (),
    seeds: tuple[int, ...] = (1, 2, 3),
    flags: tuple[str, ...] = (),
    out: Path = Path("runs/sweep"),
    launcher: tyro.conf.OmitArgPrefixes[Launcher] = Launcher(),  # noqa: B008
) -> None:
    """Run scripts x critics x tasks x seeds x flags. Run again, it skips what finished and resumes what did not.

    Args:
        env_ids: the tasks
        scripts: ours, or the modules of your forks
        critics: bvn, mlp, low-rank, action-in-phi, goal-in-f, distance, linear, mrn or module:Class (the script's own)
        seeds: one run for each
        flags: the scripts' flags, each with one value or several: latent-dim=4,16 total-timesteps=50000
        out: the folder for the runs
    """
    grid = flag_grid(flags)
    if len({settings.get("total-timesteps") for settings in grid}) > 1:
        fail("give total-timesteps one value: a longer run contains the shorter one")
    jobs = [
        make_job(out, script, critic, env_id, seed, settings)
        for seed, env_id, script, critic, settings in product(seeds, env_ids, scripts, critics or [None], grid)
    ]
    if not jobs:
        fail("--env-ids, --scripts and --seeds each need at least one value")
    stop_if_any(launcher.run(list({job.folder: job for job in jobs}.values()), out / "logs"))
