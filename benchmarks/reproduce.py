"""Run what the manual's tables still lack, and write the tables into its pages.

    python benchmarks/reproduce.py cpu --time-limit 3600
    torchrun --nproc-per-node 8 benchmarks/reproduce.py paper --tables inbiased-10

Run it from the top of the checkout. A run with a record is skipped, and a broken one goes on.
Under torchrun, each process takes whole runs. layouts.py lists them.
"""

import argparse
import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import layouts
import plans
import record
import speed
import table
from plans import Run

sys.path.insert(0, str(table.ROOT))
import support.training.devices
import support.training.flags

Job = tuple[Run, int]  # and its seed


def with_needs(runs: Iterable[Run]) -> list[Run]:
    """The runs, each once, and each after those that it needs."""
    ordered = [each for run in runs for each in (*with_needs(run.needs), run)]
    return [*dict.fromkeys(ordered)]


def runs_of(tier: str, names: list[str] | None = None) -> list[Run]:
    tables = layouts.TIERS[tier]
    return with_needs(run for name in names or tables for run in tables[name])


def needed(run: Run, seed: int) -> list[Job]:
    """The jobs whose folders this one reads. A run with one seed serves every seed."""
    return [(each, seed if each.seeds > 1 else 0) for each in run.needs]


def share(runs: list[Run], rank: int, processes: int) -> list[Job]:
    """This process's jobs. A job stays with those whose folders it reads."""
    jobs = [(run, seed) for run in runs for seed in range(run.seeds)]
    groups: list[list[Job]] = []
    for job in sorted(jobs, key=lambda job: job[1]):  # every seed 0 first
        group = []
        for need in needed(*job):
            for linked in [each for each in groups if need in each]:
                groups.remove(linked)
                group += linked
        groups.append([*group, job])
    return [job for group in groups[rank::processes] for job in group]


def command_of(run: Run, seed: int, args: argparse.Namespace) -> list[str]:
    command = shlex.split(run.command.format(seed=seed))
    if record.trains(run.script):
        command += ["--seed", str(seed)]
        if args.bf16:
            command.append("--bf16")
        if args.compile:
            command.append("--compile")
    if args.device and run.script != "diagnose.py":
        command += ["--device", args.device]
    return command


def steps(run: Run, seed: int) -> list[Job]:
    """A job, after those that it reads and whose folders are not here."""
    before = []
    for need, its_seed in needed(run, seed):
        if not record.finished(f"{need.name}-{its_seed}"):
            before += steps(need, its_seed)
    return [*dict.fromkeys(before), (run, seed)]


def unrecorded(jobs: list[Job]) -> Iterator[Job]:
    return ((run, seed) for run, seed in jobs if not record.find(f"{run.name}-{seed}"))


def work(jobs: list[Job], args: argparse.Namespace, deadline: float) -> tuple[list[str], int]:
    """The names of the jobs that failed, and the number that time left undone."""
    failed, left = [], 0
    for job in unrecorded(jobs):
        for run, seed in steps(*job):
            name, seconds = f"{run.name}-{seed}", min(deadline - time.monotonic(), 1e9)
            if name in failed:
                break
            try:
                if seconds <= 0 or not record.record(name, command_of(run, seed, args), seconds):
                    left += 1
                    break
            except subprocess.CalledProcessError:
                failed.append(name)
                break
    return failed, left


def check_the_gpu(deadline: float) -> tuple[list[str], int]:
    """The GPU tests, until they have passed once, and then the timings that have no record."""
    failed, left, passed = [], 0, Path("runs", "gpu-tests-passed")
    if not passed.exists():
        if subprocess.call(
            [
                sys.executable,
                "-m",
                "pytest",
                "-m",
                "gpu",
                "-k",
                "not compiled and not times_every_loop",
            ]
        ):
            failed.append("the GPU tests")
        else:
            passed.mkdir(parents=True)
    for case in speed.CASES:
        if not (record.RESULTS / "speed" / f"cuda-{case}.json").exists():
            if time.monotonic() > deadline:
                left += 1
            elif subprocess.call(
                [sys.executable, speed.__file__, "--rounds", "2", "--cases", case]
            ):
                failed.append(f"speed: {case}")
    return failed, left


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    about = "cpu: small networks; tuning: --holdout runs; paper: the papers' own settings"
    add("tier", choices=layouts.TIERS, help=about)
    add("--tables", nargs="+", metavar="NAME", help="such as inbiased-10 (default: all)")
    seconds = support.training.flags.at_least(0)
    add("--time-limit", type=seconds, help="stop at the first epoch's end after these seconds")
    add("--dry-run", action="store_true", help="only print the commands that are still to run")
    add("--device", help="default: cuda, else mps, else cpu")
    add("--bf16", action="store_true", help="train in bfloat16 on a CPU that has it, too")
    add("--compile", action="store_true", help="train with torch.compile")
    args = parser.parse_args(argv)
    if unknown := set(args.tables or []) - layouts.TIERS[args.tier].keys():
        names = ", ".join(layouts.TIERS[args.tier]) or "none to choose from"
        parser.error(f"{args.tier} has no table {min(unknown)}; it has {names}")
    if not os.path.exists(plans.BASELINES):
        parser.error("run this from the top of the checkout")
    deadline = time.monotonic() + (math.inf if args.time_limit is None else args.time_limit)

    try:
        device = support.training.devices.choose_device(args.device)
    except ValueError as error:
        parser.error(str(error))
    if args.tier == "gpu-short" and not device.startswith("cuda") and not args.dry_run:
        parser.error("gpu-short needs a CUDA device")
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    args.device = device if processes > 1 else args.device
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # or the runs would wait for one another
        os.environ.pop(name, None)

    jobs = share(runs_of(args.tier, args.tables), rank, processes)
    if args.dry_run:
        for run, seed in dict.fromkeys(step for job in unrecorded(jobs) for step in steps(*job)):
            print(f"{run.name}-{seed}: python {shlex.join(command_of(run, seed, args))}")
        return

    timing = args.tier == "gpu-short" and rank == 0
    try:
        failed, left = check_the_gpu(deadline) if timing else ([], 0)
        more_failed, more_left = work(jobs, args, deadline)
    except KeyboardInterrupt:
        sys.exit("Interrupted. To go on, run the same command.")
    failed, left = failed + more_failed, left + more_left
    table.write_pages()
    if left:
        print(f"Time is up, with {left} runs left. To go on, run the same command.")
    if failed:
        message = f"error: these failed, for the reasons above: {', '.join(failed)}"
        if processes == 1:
            sys.exit(message)
        print(message, file=sys.stderr)  # an exit status would make torchrun stop the others


if __name__ == "__main__":
    main()
