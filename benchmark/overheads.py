"""What ddpg_her_bvn.py's start-up, bookkeeping, buffer and cores cost, on Linux: `python -m benchmark.overheads`."""

import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
import tyro

import ddpg_her_bvn as script
from benchmark.contenders import peak_megabytes

EGG, PEN, PUSH = "HandManipulateEgg-v1", "HandManipulatePen-v1", "FetchPush-v4"


def in_turns(repeats: int, **measurements: Callable[[], float]) -> pd.Series:
    return pd.DataFrame([{name: measure() for name, measure in measurements.items()} for _ in range(repeats)]).median()


def seconds(work: Callable[[], object], number: int = 1) -> Callable[[], float]:
    return partial(timeit.timeit, work, number=number)


def python(*words: str, cores: int = 2) -> None:
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    subprocess.run(["taskset", "-c", allowed, sys.executable, *words], check=True, capture_output=True)


def speed(env_id: str, cores: int) -> float:
    """Steps a second, once learning has begun."""
    with tempfile.TemporaryDirectory() as folder:
        flags = "--no-cuda --num-envs 4 --learning-starts 400 --total-timesteps 2000 --eval-every 800 --eval-episodes 1"
        python(script.__file__, *flags.split(), "--env-id", env_id, "--run-dir", folder, cores=cores)
        rows = pd.read_csv(Path(folder, "progress.csv")).iloc[[0, -1]]
    return np.ptp(rows.step) / np.ptp(rows.seconds)


def speed_beside_another() -> float:
    with ThreadPoolExecutor() as threads:
        return mean(threads.map(speed, [PUSH] * 2, [2] * 2))


def start_up(repeats: int) -> dict[str, float]:
    until_first_step = "import ddpg_her_bvn as s; s.SyncVectorEnv.step = lambda *_: s.os._exit(0); s.main(s.Args())"
    commands = {"torch": ["-c", "import torch"], "help": [script.__file__, "--help"], "step": ["-c", until_first_step]}
    times = in_turns(repeats, **{name: seconds(partial(python, *words)) for name, words in commands.items()})
    return {"--help / import torch": times.help / times.torch, "first step / import torch": times.step / times.torch}


def buffers(repeats: int, steps_a_second: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        args, rng = script.resolve(script.Args(PUSH, cuda=False, run_dir=folder)), np.random.default_rng(0)
        script.set_up_torch(args)
        envs = script.make_envs(args, args.num_envs)
        agent = script.make_agent(args, envs.envs[0], script.Critic, None)
        steps, optimizer = script.explore(envs, agent, 0), agent.make_optimizer()
        reward_fn, before = script.probe_reward(envs.envs[0], steps), peak_megabytes()
        full, large = (script.HERBuffer(replace(args, buffer_size=n * args.buffer_size), reward_fn) for n in (1, 10))
        for buffer in full, large:
            while buffer.added < buffer.capacity:
                buffer.add(steps)
        used, data = peak_megabytes() - before, sum(x.nbytes for b in (full, large) for x in b.data.values()) / 2**20
        sampling = in_turns(  # many short turns, since the machine's drift is larger than the difference
            10 * repeats,
            full=seconds(lambda: full.sample(args.batch_size, rng), 300),
            large=seconds(lambda: large.sample(args.batch_size, rng), 300),
        )
        times = in_turns(
            repeats,
            evaluate=seconds(lambda: script.evaluate(envs, agent, rng, args.eval_episodes)),
            save=seconds(lambda: script.save(agent, script.Critic, optimizer, full, steps, [])),
        )
    pause = times.evaluate + times.save
    return {
        "evaluation and a full checkpoint / run time": pause / (pause + args.eval_every / steps_a_second),
        "sampling time, 10M / 1M steps": sampling.large / sampling.full,
        "buffer memory / its data": used / data,
    }


def main(repeats: int = 3, out: Path = Path("runs/overheads.csv")) -> None:
    """Prints ratios of medians, whose two sides are measured in turns. Needs two idle cores and 5 GB.

    Args:
        repeats: turns for each side
        out: the table
    """
    if repeats < 1 or os.process_cpu_count() < 2:
        script.fail("this needs two cores, and --repeats of at least 1")
    runs = {"egg": (EGG, 1), "egg_on_two": (EGG, 2), "pen": (PEN, 1), "push": (PUSH, 1)}
    found = in_turns(repeats, **{name: partial(speed, *run) for name, run in runs.items()}, pair=speed_beside_another)
    ratios = {
        "speed on Egg, two cores / one": found.egg_on_two / found.egg,
        "speed of each of two runs on two cores / one on one": found.pair / found.push,
        "speed on Pen / Egg": found.pen / found.egg,
    }
    table = pd.Series(ratios | buffers(repeats, found.push) | start_up(repeats)).round(2)
    out.parent.mkdir(parents=True, exist_ok=True)
    table.rename_axis("what").rename("ratio").to_csv(out)
    print(table.to_string())


if __name__ == "__main__":
    tyro.cli(main)
