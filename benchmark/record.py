"""Adds runs to curves.csv, in place of any earlier ones with the same script, task and seed."""

from pathlib import Path

import pandas as pd
import tyro

from bvn_lab.progress import find_runs, read_settings

CURVES = Path(__file__).with_name("curves.csv")
RUN = ["script", "env_id", "seed"]


def record(runs: list[Path], /, commit: str, curves: Path = CURVES) -> None:
    """Records runs that have default flags.

    Args:
        runs: run folders, or folders that hold them
        commit: the one that made the runs; its requirements.txt has the libraries' versions
    """
    table = pd.read_csv(curves, dtype={"commit": str})
    for folder in find_runs(runs):
        settings = read_settings(folder)
        run = {"script": settings["exp_name"], "env_id": settings["env_id"], "seed": settings["seed"]}
        rows = pd.read_csv(folder / "progress.csv").assign(**run, commit=commit)[table.columns]
        table = pd.concat([table[table[RUN].ne(pd.Series(run)).any(axis=1)], rows.round({"seconds": 0}).round(3)])
    table.sort_values([*RUN, "step"]).to_csv(curves, index=False, float_format="%.12g")


if __name__ == "__main__":
    tyro.cli(record)
