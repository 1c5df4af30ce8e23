"""Reads run folders' curves, and tells which runs are seeds of one arm."""

import io
import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd

from bvn_lab.runs import short_critic_name
from ddpg_her_bvn import explain, fail

COLUMNS = ["step", "seconds", "success_rate"]
# Runs that differ only in these learn in the same way.
INCIDENTAL = {"seed", "run_dir", "resume", "total_timesteps", "eval_every", "eval_episodes", "format"}
INCIDENTAL |= {"capture_video", "track", "wandb_project_name", "wandb_entity"}


def read_text(path: Path) -> str:
    return str(charset_normalizer.from_path(path).best())


def read_progress(folder: Path) -> pd.DataFrame:
    """progress.csv, also after a spreadsheet has saved it with its own separators and number formats."""
    with explain(f"cannot read {folder / 'progress.csv'}"):
        lines = read_text(folder / "progress.csv").splitlines()
        header = next((i for i, line in enumerate(lines) if "success_rate" in line.lower()), None)
        if header is None:
            raise ValueError("it has no success_rate column")
        separator = max(",;\t|", key=lines[header].count)
        table = pd.read_csv(io.StringIO("\n".join(lines[header:])), sep=separator, dtype=str, index_col=False)
        table = table.rename(columns=lambda name: name.strip().lower()).apply(lambda column: column.str.strip())
        # Such a comma cannot be one between thousands.
        decimal_comma = table.stack().str.fullmatch(r"-?(0,\d+|[\d.]+,(\d{1,2}|\d{4,}))%?").any()
        thousands = rf"[{'.' if decimal_comma else ','}\s'’](?=\d{{3}}(\D|$))"

        def numbers(column: pd.Series) -> pd.Series:
            plain = column.str.replace(thousands, "", regex=True).str.rstrip("% \xa0")
            values = pd.to_numeric(plain.str.replace(",", ".") if decimal_comma else plain)
            return values.mask(column.str.endswith("%", na=False), values / 100)

        table = pd.DataFrame({name: numbers(table[name]) for name in COLUMNS}).dropna(how="all")
        if table.step.isna().any() or not table.step.is_unique:
            raise ValueError("each row needs a step of its own")
        return table.sort_values("step", ignore_index=True)


def read_settings(folder: Path) -> dict[str, Any]:
    with explain(f"cannot read {folder / 'args.json'}"):
        settings = json.loads(read_text(folder / "args.json"))
        versions = settings.pop("versions")
        return settings | versions | {"critic": short_critic_name(settings["critic"])}


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """The run folders at or under these paths, each once."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not (files := sorted(path.rglob("args.json"))):
            fail(f"there is no run folder (one with an args.json) in {path}")
        found |= {file.parent.resolve(): file.parent for file in files}
    return list(found.values())


def label_arms(settings: Sequence[dict[str, Any]]) -> list[str]:
    """A label for each run: its name, and what tells it from others of that name on its task. Seeds share a label."""
    labels = []
    for run in settings:
        namesakes = [other for other in settings if all(other[key] == run[key] for key in ("env_id", "exp_name"))]
        keys = [key for key in run if key not in INCIDENTAL and any(other.get(key) != run[key] for other in namesakes)]
        words = [f"{key}={run[key]}" for key in keys if (key, run[key]) != ("critic", "Critic")]  # the script's own
        labels.append(" ".join([run["exp_name"], *words]))
    return labels


@dataclass
class Curve:
    table: pd.DataFrame
    finished: bool


def read_arms(paths: Sequence[Path]) -> dict[tuple[str, str], list[Curve]]:
    """Each seed's curve, by task and label."""
    folders, arms = find_runs(paths), defaultdict[tuple[str, str], dict[int, Curve]](dict)
    settings = [read_settings(folder) for folder in folders]
    for folder, run, label in zip(folders, settings, label_arms(settings), strict=True):
        if (table := read_progress(folder)).empty:
            print(f"Left out {folder}: it has no evaluation yet", file=sys.stderr)
            continue
        if table.seconds.isna().any() or not table.success_rate.between(0, 1).all():
            fail(f"each row of {folder / 'progress.csv'} needs its seconds, and a success_rate from 0 to 1")
        seeds, curve = arms[run["env_id"], label], Curve(table, table.step.max() >= run["total_timesteps"])
        if twin := seeds.get(run["seed"]):
            print(f"Seed {run['seed']} of {label} was run twice, so only the longer run counts", file=sys.stderr)
            curve = max(twin, curve, key=lambda curve: curve.table.step.max())
        seeds[run["seed"]] = curve
    if not arms:
        fail("none of these runs has an evaluation yet")
    return {key: list(seeds.values()) for key, seeds in arms.items()}
