"""Time each of evaluate.py's tests beside the bare passes that it needs, and PGD beside a peer.

    python benchmarks/evaluation.py convnet 500
    python benchmarks/evaluation.py resnet50 5000 --no-peer  # for a GPU

A bare pass is the network alone, on images that are decoded already. For --predict, it includes
reading the files. The peer is torchattacks, with the same radii, steps and step sizes. It gets the
network as it loads, and then in the channels-last layout that evaluate.py gives it.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from record import RESULTS
from speed import keep
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets
import evaluate
import inbiased

TRAINING = "--dataset cifar10 --method plain --preset gentle --image-size 32 --epochs 3"
RUN = "runs/evaluation-speed"
NETWORKS = {  # the test set serves as the shifted one too
    "convnet": f"{RUN} --ood cifar10",
    "resnet50": "--model timm/resnet50.a1_in1k --dataset tiny-imagenet --ood tiny-imagenet",
}


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@torch.no_grad()
def bare_pass(network: nn.Module, images: Tensor) -> None:
    device = evaluate.device_of(network)
    for batch in images.split(128):
        network(batch.to(device) / 255).cpu()


def passes_needed(study: evaluate.Study) -> dict[str, float]:
    """By each test's name. A backward pass counts as two more."""
    fourier = evaluate.CUTOFFS_TRIED + len(evaluate.HAMMING_RADII)
    return {
        "accuracy": 2 if study.runs() else 1,  # a run is scored on its training images too
        "reliance on border": 2,
        "reliance on colours": 2,
        f"ood {study.args.ood[0]}": 1,
        "fourier": fourier,
        "texture": len(evaluate.textures(8)) * len(evaluate.STRENGTHS),
        "ece": 1,
        "gradcam": 3 * evaluate.MAPS_SHOWN / study.args.sample,
    }


class TimedCharts(evaluate.Charts):
    """Adds up the time that goes into drawing."""

    drawing = 0.0

    def gallery(
        self, name: str, rows: Sequence[evaluate.GalleryRow], scale: evaluate.Scale | None = None
    ) -> str:
        self.drawing += seconds(partial(super().gallery, name, rows, scale))
        return ""

    def save(self, figure: Figure, name: str) -> str:
        self.drawing += seconds(partial(super().save, figure, name))
        return ""


def time_tests(study: evaluate.Study, one_pass: float) -> evaluate.Json:
    tests = ChainMap(*evaluate.all_tests(study).values())
    timings = {}
    for name, passes in (passes_needed(study) | {"pgd": 0}).items():
        for test_set in study.test_sets.values():
            test_set.answers = {}
        charts = TimedCharts(evaluate.Outputs(study.args.out, "", "timing"), study)
        with evaluate.house_style():
            whole = seconds(partial(list, tests[name](study, charts)))
        timings[name] = {"seconds": whole, "drawing": charts.drawing, "bare": passes * one_pass}
    return timings


def attack_with_the_peer(study: evaluate.Study, layout: torch.memory_format) -> evaluate.Json:
    import torchattacks

    (model,) = study.models()
    model.network.to(memory_format=layout)
    test = evaluate.sample(study)
    batches = [*zip(test.largest().split(128), test.targets(model).split(128), strict=True)]
    started = time.perf_counter()
    accuracies = []
    for eps in study.args.eps:
        steps = study.args.pgd_steps
        attack = torchattacks.PGD(model.network, eps / 255, 2.5 * eps / 255 / steps, steps)
        hits = []
        for images, labels in batches:
            attacked = attack(images / 255, labels)
            hits.append(evaluate.predict(model.network, attacked).argmax(1) == labels)
        accuracies.append(evaluate.percent(torch.cat(hits)))
    return {"seconds": time.perf_counter() - started, "accuracy": accuracies}


def time_predictions(study: evaluate.Study, one_pass: float) -> evaluate.Json:
    (model,) = study.models()
    study.args.predict = study.args.out / "images"
    study.args.predict.mkdir()
    files = []
    for number, image in enumerate(evaluate.sample(study).largest()):
        files.append(study.args.predict / f"{number}.jpg")
        datasets.to_pillow(image).save(files[-1])
    reading = seconds(lambda: [datasets.read_image(file, *model.view) for file in files])
    whole = seconds(partial(evaluate.extras().predict_or_export, study))
    return {"seconds": whole, "drawing": 0, "bare": reading + one_pass}


def measure(flags: str, with_peer: bool) -> evaluate.Json:
    args = evaluate.parse_args(flags.split())
    study = evaluate.open_study(args)
    evaluate.record_settings(study)
    (model,) = study.models()
    images = evaluate.sample(study).largest()
    evaluate.test_set(study)  # so that no test's time includes decoding
    evaluate.test_set(study, args.ood[0])

    with evaluate.evaluating(model.network):
        bare_pass(model.network, images[:128])  # these two calls warm the device up
        warm = images[:128].to(args.device) / 255
        evaluate.logits_and_gradient(model.network, warm, warm.new_zeros(len(warm)).long())
        one_pass = min(seconds(partial(bare_pass, model.network, images)) for _ in range(2))
    tests = time_tests(study, one_pass)
    (row,) = study.results["pgd"]["models"].values()
    ours = {"seconds": tests.pop("pgd")["seconds"], "accuracy": row["mean"]["accuracy"][1:]}
    attacks = {"ours": ours}
    if with_peer:
        attacks["torchattacks"] = attack_with_the_peer(study, torch.contiguous_format)
        attacks["torchattacks, channels-last"] = attack_with_the_peer(study, torch.channels_last)
    tests["--predict"] = time_predictions(study, one_pass)
    return {"images": len(images), "tests": tests, "eps": args.eps, "pgd": attacks}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("images", type=datasets.at_least(20, int))
    parser.add_argument("--no-peer", action="store_true", help="leave out torchattacks")
    options = parser.parse_args(argv)
    if options.network == "convnet":
        inbiased.train(inbiased.parse_args(f"{TRAINING} --out {RUN} --resume".split()))

    sizes = f"--limit {options.images} --sample {options.images}"
    with tempfile.TemporaryDirectory() as out:
        timing = measure(f"{NETWORKS[options.network]} {sizes} --out {out}", not options.no_peer)
    path = RESULTS / "speed" / f"evaluate-{options.network}-{options.images}.json"
    device = datasets.choose_device(None)
    keep(path, ["benchmarks/evaluation.py", *argv], device, {"network": options.network} | timing)
    print(json.dumps(timing, indent=2))


if __name__ == "__main__":
    with datasets.command_line():
        torch.backends.cudnn.benchmark = False  # as in evaluate.py
        main(sys.argv[1:])
