import sys

import tyro

from bvn_lab import jobs
from bvn_lab.diagnose import diagnose
from bvn_lab.enjoy import enjoy
from bvn_lab.experiments import experiment
from bvn_lab.plot import plot
from bvn_lab.sweep import sweep


def train(script: str, critic: str, /) -> None:
    """Run one script with another critic. The script's own flags follow.

    Args:
        script: such as td3_her_bvn
        critic: as for sweep
    """
    jobs.train(script, critic, [])


def main(words: list[str]) -> None:
    match words:
        case ["train", script, critic, *flags] if not critic.startswith("-"):
            jobs.train(script, critic, flags)
        case _:
            commands = sweep, experiment, plot, enjoy, diagnose, train
            tyro.extras.subcommand_cli_from_dict(
                {f.__name__: f for f in commands}, args=words, prog="python -m bvn_lab"
            )


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit("Interrupted. A sweep or an experiment goes on from here when you run it again.")
