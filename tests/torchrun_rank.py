"""One process of test_torchrun.py: run some commands, and keep what this rank saw of each."""

import contextlib
import io
import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import entropic_aug
import inbiased
from support import training


def watch(script, flags):
    seen = {"scored": 0}
    accuracy, write_checkpoint = training.accuracy, training.Run.write_checkpoint

    def counting(model, split, batch_size):
        def count(_, inputs):
            seen["scored"] += len(inputs[0])

        seen["scored"] *= split is None  # the last split that is there counts
        with model.register_forward_pre_hook(count):
            return accuracy(model, split, batch_size)

    def keeping(run, checkpoint):
        seen["weights"] = {key: tensor.cpu() for key, tensor in checkpoint["networks"].items()}
        write_checkpoint(run, checkpoint)

    with (
        patch.object(training, "accuracy", counting),
        patch.object(training.Run, "write_checkpoint", keeping),
        patch.object(training.command.atexit, "register"),  # once, below, and not for each command
        patch.object(sys, "argv", ["script", *flags]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            script.main()
        except SystemExit as error:
            seen["error"] = error.code
    return seen | {"printed": printed.getvalue()}


if __name__ == "__main__":
    rank, results = os.environ["RANK"], {}
    for name, (script, out, flags) in json.loads(sys.argv[1]).items():
        # A folder for each rank, as on machines that share no disk.
        flags = [*flags.split(), "--out", f"{rank}/{out}"]
        results[name] = watch({"inbiased": inbiased, "entropic": entropic_aug}[script], flags)
    torch.save(results, f"{rank}.pt")
    torch.distributed.destroy_process_group()
