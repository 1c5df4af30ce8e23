"""Our scripts beside Stable-Baselines3 and SBX on the same work, on Linux: `python -m benchmark.speed --help`."""

import contextlib
import importlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import timeit
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, Literal

import mujoco
import pandas as pd
import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

from benchmark.contenders import CONTENDERS
from ddpg_her_bvn import fail

TASKS = {
    "Fetch": {"env_id": "FetchPush-v4", "episode_steps": 50, "updates_per_step": 0.5},
    "Hand": {"env_id": "HandManipulateEgg-v1", "episode_steps": 100, "updates_per_step": 0.25},
}
WARM_UP_ROUNDS = 2  # one of random actions, and one that compiles


def race(case: dict[str, Any], pythons: dict[str, str], repeats: int) -> dict[str, dict[str, float]]:
    """Each contender's median speed. They take turns, a round at a time, so that noise falls on all alike."""
    with contextlib.ExitStack() as stack:
        log, processes = stack.enter_context(tempfile.TemporaryFile("w+")), {}
        for name, python in pythons.items():
            words = [python, "-m", "benchmark.contenders", name, json.dumps(case)]
            process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
            processes[name] = stack.enter_context(process)

        def answer(name: str) -> dict[str, float]:
            if not (line := processes[name].stdout.readline()):
                log.seek(0)
                fail(f"{name} stopped: {log.read().splitlines()[-1]}")
            return json.loads(line)

        answers = {name: [answer(name)] for name in processes}
        for _, name in product(range(WARM_UP_ROUNDS + repeats), processes):
            print(file=processes[name].stdin, flush=True)
            answers[name].append(answer(name))
    steps = case["num_envs"] * case["episode_steps"]
    return {
        name: {"speed": steps / median(x["seconds"] for x in found[-repeats:]), "megabytes": found[-1]["megabytes"]}
        for name, found in answers.items()
    }


def floor_speed(case: dict[str, Any]) -> float:
    """Steps a second, if only bare physics and the update's matrix products took time, on perfectly shared cores."""
    script = importlib.import_module(f"{case['algorithm']}_her_bvn")
    args = script.resolve(script.Args(env_id=case["env_id"], cuda=False))
    envs = script.make_envs(args, 1)
    agent, robot, physics = script.make_agent(args, envs.envs[0], script.Critic, None), envs.envs[0].unwrapped, []

    def timed_physics(_: object) -> None:
        start = time.perf_counter()
        mujoco.mj_step(robot.model, robot.data, robot.n_substeps)
        physics.append(time.perf_counter() - start)

    robot._mujoco_step = timed_physics
    steps = script.explore(envs, agent, 0)
    buffer = script.HERBuffer(args, script.probe_reward(envs.envs[0], steps))
    buffer.add(steps)
    batch = agent.normalize(buffer.sample(case["batch_size"], robot.np_random))
    with FlopCounterMode(display=False) as counter:
        for count in 1, 2:  # TD3's actor learns in one of them
            agent.update(batch, torch.optim.SGD(agent.parameters(), 0), count)
    x = torch.ones(1024, 1024, dtype=torch.bfloat16 if args.precision == "bf16" else torch.float32)
    best_rate = 2 * 1024**3 / min(timeit.repeat(lambda: x @ x, number=1, repeat=20))
    return case["cores"] / (median(physics) + case["updates_per_step"] * counter.get_total_flops() / 2 / best_rate)


def main(
    sbx_python: Path | None = None,
    algorithms: tuple[Literal["ddpg", "td3", "sac"], ...] = ("ddpg", "td3", "sac"),
    tasks: tuple[Literal["Fetch", "Hand"], ...] = ("Fetch", "Hand"),
    batch_sizes: tuple[int, ...] = (256, 1024, 4096),
    cores: tuple[int, ...] = (1, os.process_cpu_count()),
    repeats: int = 3,
    out: Path = Path("runs/speed.csv"),
) -> None:
    """Prints steps a second, the ratios to the peers, peak memory and our share of the floor's speed.

    Args:
        sbx_python: the python of an environment with sbx-rl and gymnasium-robotics; without it SBX is left out
        repeats: timed rounds for each contender
        out: the table, saved after each case
    """
    if min(repeats, *batch_sizes, *cores) < 1 or max(cores) > os.process_cpu_count():
        fail(f"--repeats, --batch-sizes and --cores must be at least 1, and --cores at most {os.process_cpu_count()}")
    if sbx_python and not sbx_python.is_file():
        fail(f"--sbx-python {sbx_python} does not exist")
    pythons = {name: sys.executable for name in CONTENDERS if name != "SBX"}
    pythons |= {"SBX": str(sbx_python)} if sbx_python else {}
    torch.set_num_threads(1)
    out.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    for batch_size, count, task, algorithm in tqdm(list(product(batch_sizes, dict.fromkeys(cores), tasks, algorithms))):
        row: dict[str, Any] = {"algorithm": algorithm, "task": task, "batch_size": batch_size, "cores": count}
        case = row | TASKS[task] | {"num_envs": min(4, math.ceil(2048 / batch_size))}  # so that no round takes long
        floor, results = floor_speed(case), race(case, pythons, repeats)
        speeds = {name: result["speed"] for name, result in results.items()}
        row |= {name: round(speed) for name, speed in speeds.items()}
        for a, b in (pair for pair in product(["ours", "ours fp32"], ["SB3", "SBX"]) if pair[1] in speeds):
            row[f"{a} / {b}"] = round(speeds[a] / speeds[b], 2)
        row["share of floor"] = round(speeds["ours"] / floor, 2)
        rows.append(row | {f"{name} MB": round(result["megabytes"]) for name, result in results.items()})
        (table := pd.DataFrame(rows)).to_csv(out, index=False)
    print(table.to_markdown(index=False))
    for name, ratios in table.filter(like=" / ").items():
        print(f"{name}: geometric mean {geometric_mean(ratios):.2f}, worst {ratios.min():.2f}")


if __name__ == "__main__":
    tyro.cli(main)
