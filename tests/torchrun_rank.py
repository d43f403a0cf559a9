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


def watch(script, flags):
    seen, save = {}, script.save

    def keeping(args, record, method, *rest):
        seen["weights"] = {
            name: weight.detach().cpu() for name, weight in method.named_parameters()
        }
        save(args, record, method, *rest)

    with (
        patch.object(script, "save", keeping),
        patch.object(torch.distributed, "destroy_process_group"),  # once, below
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
