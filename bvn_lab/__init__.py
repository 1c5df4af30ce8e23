"""Launches the scripts' runs, and reads them. `python -m bvn_lab --help` lists the commands."""

from bvn_lab.runs import load_policy

__all__ = ["load_policy"]
