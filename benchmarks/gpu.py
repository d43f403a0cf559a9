"""Make the most of a few minutes on a GPU: its tests, the papers' own runs, and the timings.

    python benchmarks/gpu.py --minutes 8 --out gpu
    python benchmarks/gpu.py --keep gpu  # later, in a checkout of the same commit

It needs no network, ends in time, and goes on past any failure. It writes summary.md, records.json
and a log for each of its four steps. What has a record is not done again, and a run that was
stopped goes on from its folder in runs/. With --device cpu, it rehearses the same steps, smaller.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import plans
import record
from plans import Run

ROOT = Path(__file__).parents[1]
TESTS_AT_ONCE = min(8, os.cpu_count() or 1)
RUNS_AT_ONCE = 2  # one fills the other's pauses. With more, a short slot might finish none.
STEPS = "tests", "runs", "timings", "compilation"
STOPPING = 15  # seconds in which a run must have started up, ended its epoch and saved it
FOLDERS = {  # a word of a data set's name -> where its files may be, under --data-dir
    "mnist": ["MNIST/raw"],
    "cifar10": ["cifar10/train", "cifar-10-batches-py"],
    "stl10": ["stl10/train", "stl10_binary"],
}
# The cases of speed.py, the most telling first, each with the aim for its speed-up
AIMS = {
    "inbiased-resnet18-cifar": 5,
    "inbiased-mlp": 20,
    "entropic-lenet": 20,
    "entropic-resnet18-cifar": 5,
    "inbiased-convnet": 20,
    "entropic-stridenet": 20,
    "inbiased-resnet18": 5,
    "inbiased-convnet-cifar10": 20,
}
COMPILED = "entropic-lenet", "inbiased-mlp"
TINY = "--image-size 16 --batch-size 4"  # for a rehearsal


class Job(NamedTuple):
    run: Run
    seed: int


class Slot:
    """The minutes on the GPU: their clock, their commands, and the files that tell of them."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.started = time.monotonic()
        self.args = args
        self.scratch = scratch
        self.is_rehearsal = args.device == "cpu"
        self.commit = record.commit()
        self.lines: list[str] = []  # of the summary
        self.records: dict[str, record.Record] = {}  # by their paths under benchmarks/results
        self.lock = Lock()

    def begin(self, step: str, share: float) -> None:
        """Start a step, which must end when this share of the minutes has passed."""
        self.log = self.args.out / f"{step}.log"
        self.log.write_text("")
        self.deadline = self.started + share * 60 * self.args.minutes
        self.tell(f"\n## {step.capitalize()}\n")

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def python(self, words: list[str]) -> str:
        """Run a command, and log what it prints. Returns "done", or what became of it."""
        if self.seconds_left() <= 0:
            return "not started, for lack of time"
        command = [sys.executable, *words]
        threads = {"OMP_NUM_THREADS": "1" if self.is_rehearsal else "2"}
        environment = os.environ | threads | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        with tempfile.TemporaryFile() as output:  # a pipe would wait for a killed job's workers
            try:
                status = subprocess.call(
                    command,
                    cwd=ROOT,
                    env=environment,
                    stdout=output,
                    stderr=output,
                    timeout=self.seconds_left(),
                )
                outcome = f"FAILED: see {self.log.name}" if status else "done"
            except subprocess.TimeoutExpired:
                outcome = "stopped, for lack of time"
            output.seek(0)
            # Of a progress bar, keep only how it ended.
            lines = [line.rstrip(b"\r").split(b"\r")[-1] for line in output.read().split(b"\n")]
        with self.lock, self.log.open("ab") as log:
            log.write(b"\n".join([f"$ python {shlex.join(words)}".encode(), *lines, b""]))
        return outcome

    def tell(self, line: str, records: dict[str, record.Record] | None = None) -> None:
        """Add to the summary and the records. Both are written now, in case we are killed."""
        with self.lock:
            print(line, flush=True)
            self.lines.append(line)
            self.records |= records or {}
            content = {"is_rehearsal": self.is_rehearsal, "records": self.records}
            self.write("records.json", json.dumps(content, indent=2))
            self.write("summary.md", "\n".join(self.lines))

    def write(self, name: str, text: str) -> None:
        temporary = self.args.out / "writing.tmp"
        temporary.write_text(text + "\n", encoding="utf-8")
        os.replace(temporary, self.args.out / name)


# The tests


def run_tests(slot: Slot, compiled: bool) -> None:
    """The GPU tests that compile, or the others. Each file has a process, so it fails alone."""
    mark = "mark.compiles" if compiled else "mark.gpu"
    files = sorted(ROOT.glob("tests/test_*.py"))
    files = [file for file in files if mark in file.read_text(encoding="utf-8")]
    marks = "gpu and compiles" if compiled else "gpu and not compiles"

    def run_file(file: Path) -> None:
        words = ["-m", "pytest", "-v", "--tb=short", "-m", marks, f"tests/{file.name}"]
        words += ["--basetemp", str(slot.scratch / file.stem)]
        slot.tell(f"- {file.name}: {slot.python(words)}")

    with ThreadPoolExecutor(TESTS_AT_ONCE) as pool:
        list(pool.map(run_file, files[:1] if slot.is_rehearsal else files))


# The runs


def dataset_of(run: Run) -> str:
    words = run.command.split()
    return words[words.index("--dataset") + 1]


def is_there(dataset: str, data_dir: Path) -> bool:
    """Whether a set can be read with no download."""
    (folders,) = [FOLDERS[word] for word in dataset.split("-") if word in FOLDERS]
    return any((data_dir / folder).is_dir() for folder in folders)


def readme_runs() -> list[Run]:
    """The README's seven rows at the papers' own settings: each method, and then plain training."""
    inbiased = plans.TIERS["paper"]["inbiased-10"]
    entropic = plans.TIERS["paper"]["entropic-5"]
    rows = entropic["Entropic"], inbiased["InBiaseD"]
    rows_to_compare = entropic["Standard training"], inbiased["Baseline"]
    runs = [cell.run for row in (*rows, *rows_to_compare) for cell in row.values()]
    return [*dict.fromkeys(runs)]


def turn_of(job: Job) -> tuple[int, bool]:
    """Every first seed comes first. Within a seed, the ResNets, which are slow, come last."""
    return job.seed, "stl10" in job.run.name


def jobs_to_run(runs: Iterable[Run]) -> list[Job]:
    jobs = [Job(run, seed) for run in runs for seed in range(run.seeds)]
    return sorted((job for job in jobs if not record.find(name_of(job))), key=turn_of)


def name_of(job: Job) -> str:
    return f"{job.run.name}-{job.seed}"


def train(slot: Slot, job: Job) -> None:
    name = name_of(job)
    command = [*job.run.command.split(), "--seed", str(job.seed), "--compile", "cuda-graph"]
    out = ROOT / "runs" / name
    if slot.is_rehearsal:
        command += f"{TINY} --limit 10 --epochs 1".split()
        out = slot.scratch / name

    outcome = "done"
    if not (out / "result.json").exists():
        seconds = max(0, slot.seconds_left() - STOPPING)
        flags = ["--device", slot.args.device, "--data-dir", str(slot.args.data_dir)]
        flags += ["--out", str(out), "--resume", "--time-limit", f"{seconds:.0f}"]
        outcome = slot.python([*command, *flags])

    if (out / "result.json").exists():
        found = record.of_folder(out, command, slot.commit)
        found["config"] |= {"data_dir": "data", "out": f"runs/{name}"}  # not this machine's paths
        text = f"- {name}: {found['test_accuracy']:.1f}% in {found['seconds']:.0f} seconds"
        slot.tell(text, {f"{dataset_of(job.run)}/{name}.json": found})
    elif (out / "metrics.jsonl").exists():
        last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
        progress = f"epoch {last['epoch']}, {last['seconds']:.0f} seconds"
        cause = "stopped, for lack of time" if outcome == "done" else outcome
        slot.tell(f"- {name}: {cause}. After {progress}, it has {last['test_accuracy']:.1f}%")
    else:
        slot.tell(f"- {name}: {outcome}")


def run_the_papers(slot: Slot) -> None:
    runs = [run for run in readme_runs() if is_there(dataset_of(run), slot.args.data_dir)]
    for dataset in sorted({*map(dataset_of, readme_runs())} - {*map(dataset_of, runs)}):
        slot.tell(f"- {dataset} is not in {slot.args.data_dir}")
    jobs = jobs_to_run(runs)
    if slot.is_rehearsal:  # one run of each script
        jobs = [*{run.script: Job(run, 0) for run in reversed(runs)}.values()]

    with ThreadPoolExecutor(RUNS_AT_ONCE) as pool:
        list(pool.map(partial(train, slot), jobs))


# The timings


def cases_to_time(slot: Slot, cases: Iterable[str], tag: str) -> list[str]:
    if slot.is_rehearsal:
        return ["inbiased-mlp"]
    return [case for case in cases if not record.find(f"cuda-{case}-{tag}")]


def time_loops(slot: Slot, compiled: bool) -> None:
    """One case at a time, so that each has the GPU to itself."""
    tag = "compiled" if compiled else "graph"
    for case in cases_to_time(slot, COMPILED if compiled else AIMS, tag):
        words = ["benchmarks/speed.py", "--cases", case, "--device", slot.args.device]
        words += ["--rounds", "1", *TINY.split()] if slot.is_rehearsal else ["--rounds", "3"]
        words += ["--compile", "default" if compiled else "cuda-graph", "--tag", tag]
        outcome = slot.python([*words, "--out", str(slot.scratch)])
        if outcome != "done":
            slot.tell(f"- {case}-{tag}: {outcome}")
            continue
        name = f"{slot.args.device}-{case}-{tag}.json"
        timing = json.loads((slot.scratch / name).read_text())
        timing["command"] = shlex.join(["python", *words])
        seconds = timing["median"]
        gain = seconds["baseline"] / seconds["ours"]
        text = f"- {case}-{tag}: {gain:.1f} times as fast as the usual loop (the aim is "
        text += f"{AIMS[case]}), in {seconds['ours'] / seconds['floor']:.2f} times the floor's time"
        slot.tell(text, {f"speed/{name}": timing})


def try_compiling(slot: Slot) -> None:
    run_tests(slot, compiled=True)
    time_loops(slot, compiled=True)


def use(slot: Slot) -> None:
    """Each step has until its share of the time has passed, and leaves the rest to the next."""
    timing_share = 0.025 * len(cases_to_time(slot, AIMS, "graph"))
    steps: dict[str, tuple[Callable[[Slot], None], float]] = {
        "tests": (partial(run_tests, compiled=False), 0.2),
        "runs": (run_the_papers, 0.87 - timing_share),
        "timings": (partial(time_loops, compiled=False), 0.87),
        "compilation": (try_compiling, 0.98),
    }
    slot.tell(f"# {slot.args.minutes:g} minutes on {slot.args.device}")
    chosen = [name for name in STEPS if name in slot.args.steps]
    for name in chosen:
        step, share = steps[name]
        slot.begin(name, 0.98 if name == chosen[-1] else share)
        try:
            step(slot)
        except Exception as error:  # even a fault of this file must not cost the later steps
            slot.tell(f"- FAILED: {error!r}")
    slot.tell(f"\nThere are {len(slot.records)} records. To keep them, run in a checkout:")
    slot.tell("`python benchmarks/gpu.py --keep FOLDER`, with the folder of this summary.")


def keep(folder: Path) -> None:
    """Put a slot's records among the others, and write the manual's tables again."""
    import table  # slow to import

    content = json.loads((folder / "records.json").read_text(encoding="utf-8"))
    if content["is_rehearsal"]:
        sys.exit(f"error: {folder} is from a rehearsal, whose figures mean nothing")
    for name, found in content["records"].items():
        found["commit"] = found["commit"] or record.commit()  # a bare copy has no history
        path = record.RESULTS / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(found, indent=2) + "\n")
        print(path)
    table.write_pages()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--minutes", type=float, help="end within this time")
    add("--out", type=Path, metavar="DIR", help="the folder for the summary, records and logs")
    add("--steps", nargs="+", choices=STEPS, default=STEPS, help="default: all four")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a rehearsal")
    add("--data-dir", type=Path, default=ROOT / "data", metavar="DIR", help="where the sets are")
    add("--keep", type=Path, metavar="DIR", help="add that folder's records to the checkout's")
    args = parser.parse_args(argv)
    if args.keep:
        keep(args.keep)
        return
    if args.minutes is None or args.out is None:
        parser.error("give --minutes and --out")
    if args.out.is_dir() and any(args.out.iterdir()):
        parser.error(f"{args.out} has files already, which would be lost: choose another --out")
    args.out.mkdir(parents=True, exist_ok=True)
    args.data_dir = args.data_dir.expanduser().absolute()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        use(Slot(args, Path(scratch)))


if __name__ == "__main__":
    main()
