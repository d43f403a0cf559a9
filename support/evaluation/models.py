"""Open models, ours or anyone's, and call them in one way."""

import copy
import json
import math
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.images import MAX_IMAGE_SIZE, View
from ..data.splits import Data, seeded
from ..files import replacing
from ..messages import blaming, note, some
from ..training import backbones
from ..training.backbones import CUSTOM, is_timm, timm_config, timm_model
from ..training.saved import read_saved, settings

Loader = Callable[..., nn.Module]  # a run's path -> its network


class NotApplicable(ValueError):
    """A test cannot be run on this model or data. The message says why, and what to do."""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[torch.device]:
    """Eval mode for a while, so that BatchNorm neither learns nor minds the batch size."""
    modes = {module: module.training for module in model.modules()}
    try:
        with suppress(NotImplementedError):  # an exported model's mode is fixed
            model.eval()
        yield next(iter([*model.parameters(), *model.buffers(), torch.empty(0)])).device
    finally:
        for module, mode in modes.items():
            module.training = mode


def floats(images: Tensor) -> Tensor:
    return images / 255 if images.dtype == torch.uint8 else images


def call(model: nn.Module, images: Tensor, class_count: int | None = None) -> Tensor:
    """A model's scores as a matrix, whatever its precision and whatever it wraps them in."""
    weight = next((each for each in model.parameters() if each.is_floating_point()), None)
    output = model(floats(images) if weight is None else floats(images).to(weight.dtype))
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = output.get("logits", [*output.values()])
    parts = output if isinstance(output, tuple | list) else [output]
    found = [x for x in parts if isinstance(x, Tensor) and x.shape[:1] == images.shape[:1]]
    if not (found := [each.reshape(len(images), -1) for each in found]):
        raise ValueError(f"the model returns a {type(output).__name__} with no logits in it")
    scores = next((each for each in found if each.shape[1] == class_count), found[0])
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


@torch.no_grad()
def predict(model: nn.Module, images: Tensor, batch_size: int = 128) -> Tensor:
    """Images, as uint8 or in [0, 1] -> N x classes logits, on the CPU."""
    with evaluating(model) as device:
        return torch.cat([call(model, x.to(device)).cpu() for x in images.split(batch_size)])


class Ensemble(nn.Module):
    """The logarithm of several models' mean softmax. They must share their classes."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, images: Tensor) -> Tensor:
        logits = torch.stack([model(images) for model in self.models])
        return logits.log_softmax(2).logsumexp(0) - math.log(len(logits))


@dataclass(eq=False)
class Model:
    network: nn.Module
    classes: list[str]
    view: View
    run: Path | None = None  # as it was given: the folder, or a file in it
    saved: dict[str, Any] = field(default_factory=dict)  # the run's script, config and data
    history: list[dict[str, float]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    trained: Tensor | None = None  # the identities of its training images, if it recorded them
    data: Data | None = None  # what it was trained and tested on, if that is still there unchanged
    at_home: bool = False  # and that is --dataset

    @property
    def config(self) -> dict[str, Any]:
        return self.saved.get("config", {})

    @property
    def settings(self) -> dict[str, Any]:
        found = {"image_size": self.view.size, "epochs": len(self.history) or self.config["epochs"]}
        return settings(self.config) | found


def open_run(path: Path, load: Loader) -> Model:
    saved, folder = read_saved(path), path if path.is_dir() else path.parent
    view = View(saved["data"]["image_size"], saved["config"]["grey_bits"])
    about = {key: saved[key] for key in ("script", "config", "data")}
    model = Model(load(path), saved["data"]["classes"], view, path, about, trained=saved["trained"])
    if (folder / "metrics.jsonl").exists():
        model.history = [*map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())]
    if (folder / "result.json").exists():  # the study counts copies for itself
        warnings = read_saved(folder / "result.json").get("warnings", [])
        model.warnings = [each for each in warnings if "training image" not in each]
    elif (folder / "checkpoint.pt").exists():
        model.warnings = [f"the run is unfinished: this is its epoch {len(model.history)}"]
    return model


def open_runs(paths: list[str], load: Loader) -> tuple[list[Model], dict[str, str]]:
    """The runs that open, and why any others do not: runs/* takes in whatever lies there."""
    runs, dead, outputs = [], {}, ("results.json", "predictions.csv")
    files: dict[Path, Path] = {}
    for path in map(Path, paths):
        files.setdefault((path / "model.pt" if path.is_dir() else path).resolve(), path)
    for file, path in files.items():
        try:
            if file.exists() or not any((path / name).exists() for name in outputs):
                runs.append(open_run(path, load))
        except (ValueError, OSError) as error:
            if not path.exists():
                raise
            dead[str(path)] = str(error)
    return runs, dead


def group_seeds(runs: list[Model]) -> dict[str, list[Model]]:
    """Name the rows of a comparison. Runs that differ only in their seed share one."""

    def short_name(row: list[Model]) -> str:
        names = [Path(os.path.abspath(str(m.run).removesuffix("model.pt"))).name for m in row]
        shared = re.sub(r"[\W_]*(seed)?[\W_]*\d*$", "", os.path.commonprefix(names))
        return (shared or row[0].config["method"]) if names[1:] else names[0]

    rows, taken = defaultdict(list), Counter[Any]()
    for run in runs:
        settings = run.settings | {"seed": None}
        recipe = repr((sorted(settings.items()), run.saved["data"]["sha256"], run.classes))
        taken[recipe, run.config["seed"]] += 1  # a seed that comes twice starts another row
        rows[recipe, taken[recipe, run.config["seed"]]].append(run)
    names = Counter(map(short_name, rows.values()))
    return {short_name(r) if names[short_name(r)] == 1 else str(r[0].run): r for r in rows.values()}


def make_ensembles(rows: dict[str, list[Model]], load: Loader) -> dict[str, list[Model]]:
    ensembles = {}
    for name, row in rows.items():
        if row[0].config.get("method") == "inbiased" and row[0].config["edges"] != CUSTOM:
            pairs = [replace(m, network=load(m.run, "ensemble")) for m in row]
            ensembles[f"{name} + ShapeNet"] = pairs
        if row[1:]:
            deep = replace(row[0], network=Ensemble([model.network for model in row]))
            ensembles[f"{name}, DeepEnsemble of {len(row)}"] = [deep]
    return ensembles


class Foreign(nn.Module):
    """Somebody else's network, made to behave as ours do: a logit for each class."""

    classes: list[str]
    image_size: int
    class_count: int | None = None  # picks the logits out of several outputs
    gives_probabilities = False

    def __init__(self, network: nn.Module, normalise: nn.Module) -> None:
        super().__init__()
        self.network, self.normalise = network, normalise

    def forward(self, images: Tensor) -> Tensor:
        scores = call(self.network, self.normalise(images), self.class_count)
        if self.gives_probabilities:
            scores = torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores
            return (scores + torch.finfo(scores.dtype).tiny).log()
        return F.pad(scores, [1, 0]) if scores.shape[1] == 1 else scores  # sigmoid(z) for class 1

    def probe(self, size: int) -> int:
        """Find out whether it ends in a softmax or a sigmoid. Returns its number of classes."""
        colours = torch.tensor([*product([0, 0.8], repeat=3)])[:, :, None, None]
        images = colours + 0.2 * torch.rand(3, size, size, generator=seeded(0))
        raw = nn.Sequential(self.normalise, self.network)
        with evaluating(raw) as device, torch.no_grad():
            scores = torch.cat([call(raw, x, self.class_count) for x in images.to(device).split(2)])
            sum_to_1 = scores.shape[1] > 1 and (scores.sum(1) - 1).abs().max() < 0.02
            if not sum_to_1 and scores.equal(scores.clamp(0, 1)):
                scores = call(raw, 40 * images.to(device) - 20)  # small logits would grow here
        self.gives_probabilities = scores.equal(scores.clamp(0, 1))
        return max(scores.shape[1], 2)


def imagenet_classes() -> list[str]:
    import torchvision

    return torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]


def wordnet_ids(class_count: int = 1000) -> list[str]:
    """Of ImageNet's classes, in order: the usual 1,000, or a larger set that timm knows."""
    try:
        from timm.data import ImageNetInfo, infer_imagenet_subset
    except ImportError as error:
        raise NotApplicable("ImageNet's WordNet ids come from timm: pip install timm") from error
    subset = infer_imagenet_subset({"num_classes": class_count})
    return ImageNetInfo(subset).label_names() if subset else []


def declared(network: nn.Module) -> dict[str, Any]:
    """What a network says of its classes and its input, as timm, Hugging Face and we say it."""
    about: dict[str, Any] = {}
    for part in reversed([*network.modules()]):  # the outermost has the last word
        if timm := getattr(part, "pretrained_cfg", None):
            about |= {"image_size": timm["input_size"][-1], "crop": timm.get("crop_pct") or 1.0}
            about |= {"classes": timm["label_names"]} if timm.get("label_names") else {}
        config = getattr(part, "config", None)
        names = {int(i): name for i, name in (getattr(config, "id2label", None) or {}).items()}
        if names and names.get(0) != "LABEL_0":
            about["classes"] = [names[i] for i in sorted(names)]
        about |= {"image_size": size} if (size := getattr(config, "image_size", None)) else {}
    ours = [key for key in ("classes", "image_size") if hasattr(network, key)]
    return about | {key: getattr(network, key) for key in ours}


def build_network(source: str, device: str) -> tuple[Foreign, dict[str, Any]]:
    parts, notes = re.fullmatch(r"(.+?:\w+)(?:=(.*))?", source), {"about.json": "{}"}
    about: dict[str, Any] = {}
    if parts:
        build = partial(backbones.find_function(parts[1]), *filter(None, [parts[2]]))
    elif source.endswith(".pt2") and os.path.isfile(source):
        build = partial(torch.export.load, source, extra_files=notes)
    elif source.startswith("timm/"):
        if not (count := timm_config(source).num_classes):
            raise ValueError(f"{source} has no classifier: train one with --arch {source} --freeze")
        about["classes"] = imagenet_classes() if count == 1000 else wordnet_ids(count) or None
        build = partial(timm_model, source, timm_config(source).input_size[-1])
    else:
        raise ValueError(f"--model {source} must be MODULE:FUNCTION, timm/NAME or a .pt2 file")
    with blaming(f"--model {source} failed"):
        network = build()
    if isinstance(network, torch.export.ExportedProgram):  # `to` would leave its constants behind
        network = import_module("torch.export.passes").move_to_device_pass(network, device).module()
    if not isinstance(network, nn.Module):
        raise ValueError(f"--model {source} must return an nn.Module, not {type(network).__name__}")
    if isinstance(network, torch.fx.GraphModule):  # an exported graph knows the shape of its input
        example = network.graph.find_nodes(op="placeholder")[0].meta.get("val")
        batch, *_, size = [None, None] if example is None else example.shape
        if isinstance(batch, int):
            remedy = "export it with dynamic_shapes=[{0: torch.export.Dim.AUTO}], on two images"
            raise ValueError(f"{source} has a fixed batch size of {batch}: {remedy}")
        about |= {"image_size": size} if isinstance(size, int) else {}
    timm = getattr(network, "pretrained_cfg", None)  # a wrapper around it does its own normalising
    normalise = backbones.Normalise(timm["mean"], timm["std"]) if timm else nn.Identity()
    about |= json.loads(notes["about.json"]) | declared(network)
    return Foreign(network, normalise).to(device), about


def open_network(source: str, folders: list[str], sizes: list[int], device: str) -> Model:
    """A --model. What it leaves open comes from the data: the `folders`, and `sizes` to try."""
    network, about = build_network(source, device)
    classes, warnings = about.get("classes"), []
    network.class_count = len(folders if classes is None else classes)
    for size in (sizes := [about["image_size"]] if about.get("image_size") else sizes):
        if not isinstance(size, int) or not 1 <= size <= MAX_IMAGE_SIZE:
            raise ValueError(f"the .image_size of {source} must be one number, not {size!r}")
        cause = f"--model {source} fails on images of {some(sizes)} pixels"
        with suppress(ValueError) if size != sizes[-1] else nullcontext():
            with blaming(cause, "if it needs another size, set its .image_size"):
                outputs = network.probe(size)
            break
    if network.gives_probabilities:
        warnings.append("its outputs look like probabilities, so their logarithms serve as logits")
    if classes is None and outputs == 1000 != len(folders):
        classes, size = imagenet_classes(), about.get("image_size") or 224
        note(f"{source} has 1,000 outputs and no .classes: taking them for ImageNet's")
    elif classes is None:
        numbers = [str(i) for i in range(len(folders))]
        classes = numbers if set(folders) == set(numbers) else folders
        natural = sorted(folders, key=lambda c: re.sub(r"\d+", lambda n: n[0].zfill(20), c.lower()))
        if natural != folders or outputs == 1000 and not folders[0].startswith("n01440764"):
            order = f"{'numeric' if classes is numbers else 'text'} order ({some(classes)})"
            warnings.append(f"its outputs are taken to be in {order}: set .classes if they are not")
    if len(classes) != outputs:
        cause = f"--model {source} has {outputs} outputs for {len(classes)} classes"
        raise ValueError(f"{cause}: set its .classes to their names, in order")
    network.classes, network.image_size = [*map(str, classes)], size
    view = View(size, None, about.get("crop", 1.0))
    return Model(network, network.classes, view, warnings=warnings)


def is_imagenet(classes: list[str]) -> bool:
    return len(classes) == 1000 and classes[0].lower().startswith("tench")


def match(names: list[str], classes: list[str]) -> list[int]:
    """Each name's index among the classes, or -1. By WordNet id if both have one, else by words."""

    def parts(name: str) -> tuple[str, str]:
        text = unicodedata.normalize("NFC", name).casefold().replace("_", " ")
        wnid = re.search(r"\bn\d{8}\b[ ,:-]*", text)
        words = text.replace(wnid[0], "") if wnid else text
        return wnid[0][:9] if wnid else "", " ".join(words.split())

    wanted, known, found = [*map(parts, names)], [*map(parts, classes)], []
    if is_imagenet(classes) and any(wnid for wnid, _ in wanted):
        known = [(wnid, words) for wnid, (_, words) in zip(wordnet_ids(), known, strict=True)]
    for name, (wnid, words) in zip(names, wanted, strict=True):
        alike = [i for i, (w, t) in enumerate(known) if (w == wnid if w and wnid else t == words)]
        alike = [classes.index(name)] if name in classes else alike
        found.append(alike[0] if len(alike) == 1 else -1)
    if twice := [names[k] for k, i in enumerate(found) if i >= 0 and found.count(i) > 1]:
        raise ValueError(f"several classes match one of the model's: {some(twice)}")
    return found


def export(model: nn.Module, file: str | Path) -> None:
    """Write what `load_model` gave as a .pt2 file, with its classes and size in about.json."""
    about: dict[str, Any] = {key: getattr(model, key) for key in ("classes", "image_size")}
    example = torch.zeros(2, 3, about["image_size"], about["image_size"])
    with blaming("torch cannot export this model"):
        model = copy.deepcopy(model).cpu().eval().to(memory_format=torch.contiguous_format)
        any_batch = [{0: torch.export.Dim.AUTO}]
        program = torch.export.export(model, (example,), dynamic_shapes=any_batch)
    with replacing(Path(file)) as opened:
        torch.export.save(program, opened, extra_files={"about.json": json.dumps(about)})


def timm_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict of a run with --arch timm/NAME, for timm's model with as many classes."""
    found = [each for each in model.modules() if isinstance(each, backbones.Backbone)]
    if len(found) != 1 or not is_timm(found[0].arch):
        raise ValueError("this is not one network that was trained with --arch timm/NAME")
    if isinstance(found[0], backbones.Attending):
        raise ValueError("timm's model reads the class token: train with --no-attend, or export")
    weights = found[0].network.state_dict()
    head = [each for each in model.modules() if isinstance(each, nn.Linear)][-1]
    names, about = timm_config(found[0].arch).classifier, vars(model)
    for name in [names] if isinstance(names, str) else names:  # a distilled model has two heads
        weights |= head.state_dict(prefix=f"{name}.")
    theirs = timm_model(found[0].arch, about["image_size"], False, num_classes=len(head.weight))
    with blaming("this timm model has another kind of head", "export the run"):
        theirs.load_state_dict(weights)
    return {key: tensor.contiguous() for key, tensor in weights.items()}
