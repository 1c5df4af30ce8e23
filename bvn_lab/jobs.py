"""Training runs as jobs, on the local cores or on Slurm. Each does what is left to do in its folder."""

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import submitit
import tyro
from filelock import FileLock
from tqdm import tqdm

from bvn_lab.progress import read_progress
from bvn_lab.runs import find_critic, find_script
from ddpg_her_bvn import explain, fail

POLL_SECONDS = 1


def train(script: str, critic: str | None, flags: Sequence[str]) -> Path:
    module = find_script(script)
    return module.main(tyro.cli(module.Args, args=flags, prog=script), find_critic(module, critic))


@dataclass
class Job(submitit.helpers.Checkpointable):  # so Slurm queues it again when it is pre-empted or out of time
    script: str
    critic: str | None
    settings: dict[str, str]  # by flag, without the dashes
    folder: Path

    def setting_flags(self) -> list[str]:
        script, words = find_script(self.script), []
        for flag, value in self.settings.items():
            if not hasattr(script.Args, name := flag.replace("-", "_")):
                fail(f"{self.script} has no flag --{flag}")
            if not isinstance(getattr(script.Args, name), bool):
                words.append(f"--{flag}={value}")
            elif value.lower() in ("true", "false"):
                words.append(f"--{flag}" if value.lower() == "true" else f"--no-{flag}")
            else:
                fail(f"{flag} is {value!r}, but must be true or false")
        return words

    def flags(self) -> list[str]:
        if (self.folder / "checkpoint.pt").exists():
            return [*self.setting_flags(), f"--total-timesteps={self.total_steps}", f"--resume={self.folder}"]
        return [*self.setting_flags(), f"--run-dir={self.folder}"]

    def command(self) -> str:
        module = ["bvn_lab", "train", self.script, self.critic] if self.critic else [find_script(self.script).__name__]
        return shlex.join(["python", "-m", *module, *self.flags()])

    @cached_property
    def total_steps(self) -> int:
        """Checks the settings too."""
        script = find_script(self.script)
        args = tyro.cli(script.Args, args=self.setting_flags(), prog=self.script)
        return script.resolve(args, find_critic(script, self.critic)).total_timesteps

    def steps_left(self) -> int:
        done = 0
        with contextlib.suppress(SystemExit):  # a file that is missing or unreadable, the run writes anew
            done = max(read_progress(self.folder).step, default=0)
        return max(0, self.total_steps - int(done))

    def __call__(self) -> str | None:
        """Returns what went wrong, if anything did."""
        with FileLock(f"{self.folder}.lock"):  # a job of an earlier sweep may still be at work here
            try:
                if self.steps_left():
                    train(self.script, self.critic, self.flags())
            except SystemExit as error:
                if not isinstance(error.code, str):  # submitit's own exit, after it has queued the job again
                    raise
                return error.code.removeprefix("error: ")
        return None


@dataclass
class Launcher:
    """Where the runs go."""

    workers: int | None = None
    """local runs at a time (one for each core)"""
    slurm: tuple[str, ...] | None = None
    """submit to Slurm, with these of submitit's settings, such as partition=gpu time=600 gpus_per_node=1"""
    dry_run: bool = False
    """print the commands instead"""

    def executor(self, logs: Path) -> submitit.Executor:
        executor: submitit.Executor
        if self.slurm is None:
            executor = submitit.LocalExecutor(logs)
            # submitit hides the GPUs from local jobs.
            gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
            show = "unset CUDA_VISIBLE_DEVICES" if gpus is None else f"export CUDA_VISIBLE_DEVICES={shlex.quote(gpus)}"
            quiet = f"exec 2>>{shlex.quote(str(logs / 'local.err'))}"  # its controller answers Ctrl-C with a traceback
            executor.update_parameters(timeout_min=10**6, setup=[show, quiet])
            return executor
        with explain("cannot use Slurm"):
            executor = submitit.SlurmExecutor(logs, max_num_timeout=100)
            settings = {key: int(value) if value.isdigit() else value for key, value in pairs(self.slurm)}
            executor.update_parameters(**{"time": 24 * 60, "cpus_per_task": 2, "job_name": "bvn"} | settings)
        return executor

    def run(self, jobs: Sequence[Job], logs: Path) -> list[Job]:
        """Runs what is unfinished, and returns the jobs that failed."""
        if self.workers is not None and self.workers < 1:
            fail("--workers must be at least 1")
        todo = [job for job in jobs if job.steps_left()]
        for job in {job.settings["env-id"]: job for job in todo}.values():  # a wrong id should not wait in a queue
            script = find_script(job.script)
            script.make_env(script.Args(env_id=job.settings["env-id"])).close()
        print(f"{len(jobs) - len(todo)} of {len(jobs)} runs are finished", file=sys.stderr)
        if self.dry_run or not todo:
            print(*(job.command() for job in todo), sep="\n", end="\n" * bool(todo))
            return []
        executor, running, failed = self.executor(logs.resolve()), dict[submitit.Job[Any], Job](), []
        workers = self.workers or (os.process_cpu_count() if self.slurm is None else len(todo))
        left = {job.folder: job.steps_left() for job in todo}
        with tqdm(total=sum(left.values()), unit="step", smoothing=0) as bar:
            while todo or running:
                while todo and len(running) < workers:
                    with explain("cannot submit a job"):
                        running[executor.submit(todo[0])] = todo[0]
                    del todo[0]
                time.sleep(POLL_SECONDS)
                for handle, job in list(running.items()):
                    if handle.done() and (problem := outcome(handle, running.pop(handle))):
                        bar.write(problem, sys.stderr)
                        failed.append(job)
                    left[job.folder] = job.steps_left()
                bar.update(bar.total - sum(left.values()) - bar.n)
        return failed


def outcome(handle: submitit.Job[Any], job: Job) -> str | None:
    try:
        problem = handle.result()
    except Exception:
        problem = f"it crashed; see {handle.paths.stderr}"
    return problem and f"{job.folder} failed: {problem}"


def stop_if_any(failed: Sequence[Job]) -> None:
    if failed:
        fail(f"{len(failed)} of the runs failed, as told above. The same command tries them again")


def pairs(words: Sequence[str]) -> list[tuple[str, str]]:
    for word in (word for word in words if "=" not in word):
        fail(f"{word!r} must have the form name=value")
    return [(name, value) for name, _, value in (word.partition("=") for word in words)]
