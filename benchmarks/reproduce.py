"""Run what the manual's tables still lack, and write the tables into its pages.

    python benchmarks/reproduce.py cpu --time-limit 3600
    torchrun --nproc-per-node 8 benchmarks/reproduce.py paper --tables inbiased-10

Run it from the top of the checkout. A run with a record is skipped, and a broken one goes on.
Under torchrun, each process takes whole runs. The files in tables/ list them.
"""

import argparse
import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import plans
import record
import table
from plans import Run

import datasets

sys.path.insert(0, str(table.ROOT))

Job = tuple[Run, int]  # and its seed


@dataclass
class Outcome:
    failed: list[str] = field(default_factory=list)  # their names
    left: int = 0  # how many the time limit left undone


def with_needs(runs: Iterable[Run]) -> list[Run]:
    """The runs, each once, and each after those that it needs."""
    ordered = [each for run in runs for each in (*with_needs(run.needs), run)]
    return [*dict.fromkeys(ordered)]


def runs_of(tier: str, names: list[str] | None = None) -> list[Run]:
    tables = plans.TIERS[tier]
    return with_needs(run for name in names or tables for run in plans.runs_of(tables[name]))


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
            command += ["--compile", args.compile]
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


def work(jobs: list[Job], args: argparse.Namespace, deadline: float, outcome: Outcome) -> None:
    for job in unrecorded(jobs):
        for run, seed in steps(*job):
            name = f"{run.name}-{seed}"
            seconds = min(deadline - time.monotonic(), 1e9)
            if name in outcome.failed:
                break
            try:
                if seconds <= 0 or not record.record(name, command_of(run, seed, args), seconds):
                    outcome.left += 1
                    break
            except subprocess.CalledProcessError:
                outcome.failed.append(name)
                break


def print_commands(jobs: list[Job], args: argparse.Namespace) -> None:
    still_to_run = [step for job in unrecorded(jobs) for step in steps(*job)]
    for run, seed in dict.fromkeys(still_to_run):
        print(f"{run.name}-{seed}: python {shlex.join(command_of(run, seed, args))}")


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    about = "paper: the papers' settings; cpu: small networks; tuning: --holdout; readme: its table"
    add("tier", choices=plans.TIERS, help=about)
    add("--tables", nargs="+", metavar="NAME", help="such as inbiased-10 (default: all)")
    add(
        "--time-limit",
        type=datasets.at_least(0),
        help="stop at the first epoch's end after these seconds",
    )
    add("--dry-run", action="store_true", help="only print the commands that are still to run")
    add("--device", help="default: cuda, else mps, else cpu")
    add("--bf16", action="store_true", help="train in bfloat16 on a CPU that has it, too")
    about = "as the scripts take it; on a GPU, cuda-graph is far faster"
    add("--compile", nargs="?", const="default", choices=["default", "cuda-graph"], help=about)
    args = parser.parse_args(argv)

    unknown = set(args.tables or []) - plans.TIERS[args.tier].keys()
    if unknown:
        names = ", ".join(plans.TIERS[args.tier])
        parser.error(f"{args.tier} has no table {min(unknown)}; it has {names}")
    if not os.path.exists("benchmarks/baselines.py"):
        parser.error("run this from the top of the checkout")
    try:
        device = datasets.choose_device(args.device)
    except ValueError as error:
        parser.error(str(error))
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # each process names its own GPU to its runs
        args.device = device
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    deadline = time.monotonic() + (math.inf if args.time_limit is None else args.time_limit)
    # The runs must not see torchrun's variables, or they would wait for one another.
    rank = int(os.environ.pop("RANK", 0))
    processes = int(os.environ.pop("WORLD_SIZE", 1))
    os.environ.pop("LOCAL_RANK", None)

    jobs = share(runs_of(args.tier, args.tables), rank, processes)
    if args.dry_run:
        print_commands(jobs, args)
        return

    outcome = Outcome()
    try:
        work(jobs, args, deadline, outcome)
    except KeyboardInterrupt:
        sys.exit("Interrupted. To go on, run the same command.")
    table.write_pages()
    if outcome.left:
        print(f"Time is up, with {outcome.left} runs left. To go on, run the same command.")
    if outcome.failed:
        message = f"error: these failed, for the reasons above: {', '.join(outcome.failed)}"
        if processes == 1:
            sys.exit(message)
        print(message, file=sys.stderr)  # an exit status would make torchrun stop the others


if __name__ == "__main__":
    main()
