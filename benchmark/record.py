"""Adds runs to curves.csv, in place of any earlier ones with the same script, task and seed."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
import tyro

from bvn_lab.progress import find_runs, read_settings
from bvn_lab.runs import SCRIPTS, find_script
from ddpg_her_bvn import fail

CURVES = Path(__file__).with_name("curves.csv")
RUN = ["script", "env_id", "seed"]
FREE = "seed|total_timesteps|run_dir|resume|cuda|precision|compile|num_threads|capture_video|track|wandb_.*"


def changed_settings(settings: dict[str, Any]) -> list[str]:
    """Those that make the run another method than the script that it is named after."""
    script = find_script(settings["exp_name"])
    defaults = vars(script.resolve(script.Args(settings["env_id"]))) | {"critic": "Critic", "script": script.__name__}
    return [name for name, value in defaults.items() if settings.get(name) != value and not re.fullmatch(FREE, name)]


def record(runs: list[Path], /, commit: str, curves: Path = CURVES) -> None:
    """Records runs. Under a script's own name, it takes only those with that script's defaults.

    Args:
        runs: run folders, or folders that hold them
        commit: the one that made the runs; its requirements.txt has the libraries' versions
    """
    table = pd.read_csv(curves, dtype={"commit": str})
    for folder in find_runs(runs):
        settings = read_settings(folder)
        if settings["exp_name"] in SCRIPTS and (changed := changed_settings(settings)):
            fail(f"{folder} has its own {', '.join(changed)}, so it needs its own exp_name in args.json")
        run = {"script": settings["exp_name"], "env_id": settings["env_id"], "seed": settings["seed"]}
        if (progress := pd.read_csv(folder / "progress.csv")).empty:
            fail(f"{folder} has no evaluation yet, so nothing was recorded")
        rows = progress.assign(**run, commit=commit)[table.columns]
        table = pd.concat([table[table[RUN].ne(pd.Series(run)).any(axis=1)], rows.round({"seconds": 0}).round(3)])
    table.sort_values([*RUN, "step"]).to_csv(curves, index=False, float_format="%.12g")


if __name__ == "__main__":
    tyro.cli(record)
