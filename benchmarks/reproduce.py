"""Run what the papers' tables still lack, and write the tables into docs/results.md.

    python benchmarks/reproduce.py cpu --time-limit 3600
    torchrun --nproc-per-node 8 benchmarks/reproduce.py paper --tables inbiased-10

Run it from the top of the checkout. A run with a record is skipped, and a broken one goes on.
Under torchrun, each process takes whole runs. papers.py lists them.
"""

import argparse
import math
import os
import shlex
import subprocess
import sys
import time

import papers
import record
import speed
import table
from papers import Run

sys.path.insert(0, str(table.ROOT))
import datasets
from inbiased import at_least

TIERS = {"cpu": papers.CPU, "gpu-short": {}, "paper": papers.PAPER}

Job = tuple[Run, int]  # and its seed


def runs_of(tier: str, names: list[str] | None = None) -> list[Run]:
    if tier == "gpu-short":
        return papers.GPU_SHORT
    tables = [TIERS[tier][name] for name in names or TIERS[tier]]
    runs = [cell.run for each in tables for row in each.values() for cell in row.values()]
    return [*dict.fromkeys(each for run in runs for each in (*run.needs, run))]


def share(runs: list[Run], rank: int, processes: int) -> list[Job]:
    """This process's jobs. An evaluation stays with the runs that it reads."""
    groups: list[list[Run]] = []
    for run in runs:
        linked = [group for group in groups if set(group) & set(run.needs)]
        groups = [group for group in groups if group not in linked]
        groups.append([*(other for group in linked for other in group), run])
    jobs = [[(run, seed) for run in g if seed < run.seeds] for seed in range(3) for g in groups]
    return [job for group in [*filter(None, jobs)][rank::processes] for job in group]


def command_of(run: Run, seed: int, args: argparse.Namespace) -> list[str]:
    command = shlex.split(run.command.format(seed=seed))
    if not run.needs:
        command += ["--seed", str(seed), *["--bf16"] * args.bf16, *["--compile"] * args.compile]
    return command + ["--device", args.device] * bool(args.device)


def work(jobs: list[Job], args: argparse.Namespace, deadline: float) -> tuple[list[str], int]:
    """The names of the jobs that failed, and the number that time left undone."""
    failed, left = [], 0
    for run, seed in jobs:
        if (record.RESULTS / f"{run.name}-{seed}.json").exists():
            continue
        # A record may come from another machine, and an evaluation needs the model itself.
        absent = [r for r in run.needs if not os.path.exists(f"runs/{r.name}-{seed}/result.json")]
        for each in (*absent, run):
            name, command = f"{each.name}-{seed}", command_of(each, seed, args)
            if args.dry_run:
                print(f"{name}: python {shlex.join(command)}")
                continue
            if name in failed:
                break
            seconds = deadline - time.monotonic()
            try:
                if seconds <= 0 or not record.record(name, command, min(seconds, 1e9)):
                    left += 1
                    break
            except subprocess.CalledProcessError:
                failed.append(name)
                break
    return failed, left


def time_the_gpu(deadline: float) -> tuple[list[str], int]:
    failed, left = [], 0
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
    add("tier", choices=TIERS, help="cpu: small networks; paper: the papers' own settings")
    add("--tables", nargs="+", metavar="NAME", help="such as inbiased-10 (default: all)")
    add("--time-limit", type=at_least(0), help="stop at the first epoch's end after these seconds")
    add("--dry-run", action="store_true", help="only print the commands that are still to run")
    add("--device", help="default: cuda, else mps, else cpu")
    add("--bf16", action="store_true", help="train in bfloat16 on a CPU that has it, too")
    add("--compile", action="store_true", help="train with torch.compile")
    args = parser.parse_args(argv)
    if unknown := set(args.tables or []) - TIERS[args.tier].keys():
        names = ", ".join(TIERS[args.tier]) or "none to choose from"
        parser.error(f"{args.tier} has no table {min(unknown)}; it has {names}")
    if not os.path.exists(papers.BASELINES):
        parser.error("run this from the top of the checkout")
    deadline = time.monotonic() + (math.inf if args.time_limit is None else args.time_limit)

    try:
        device = datasets.choose_device(args.device)
    except ValueError as error:
        parser.error(str(error))
    if args.tier == "gpu-short" and not device.startswith("cuda") and not args.dry_run:
        parser.error("gpu-short needs a CUDA device")
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    args.device = device if processes > 1 else args.device
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # or the runs would wait for one another
        os.environ.pop(name, None)

    timing = args.tier == "gpu-short" and rank == 0 and not args.dry_run
    try:
        failed, left = time_the_gpu(deadline) if timing else ([], 0)
        more = work(share(runs_of(args.tier, args.tables), rank, processes), args, deadline)
    except KeyboardInterrupt:
        sys.exit("Interrupted. To go on, run the same command.")
    if not args.dry_run:
        table.write_pages()
    if left := left + more[1]:
        print(f"Time is up, with {left} runs left. To go on, run the same command.")
    if failed := failed + more[0]:
        message = f"error: these failed, for the reasons above: {', '.join(failed)}"
        if processes == 1:
            sys.exit(message)
        print(message, file=sys.stderr)  # an exit status would make torchrun stop the others


if __name__ == "__main__":
    main()
