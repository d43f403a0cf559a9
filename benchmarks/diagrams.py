"""A diagram of each method's networks and losses, which figures.py draws for the manual."""

from typing import NamedTuple

from matplotlib.figure import Figure

# What each kind of box is filled with
NETWORK = "#bcd7ee"
VALUE = "white"
LOSS = "#fbdcb4"


class Box(NamedTuple):
    x: float
    y: float
    text: str
    kind: str = VALUE


def diagram(boxes: dict[str, Box], arrows: str, height: float) -> Figure:
    """`arrows` has paths such as "a>b>c", with spaces between them."""
    figure = Figure(figsize=(11, height))
    figure.set_layout_engine("none")  # the house style would fit the axes to the boxes
    axes = figure.subplots()
    axes.set_axis_off()
    patches = {}
    for name, box in boxes.items():
        frame = {"boxstyle": "round,pad=0.5", "facecolor": box.kind, "edgecolor": "grey"}
        label = axes.text(box.x, box.y, box.text, ha="center", va="center", bbox=frame)
        patches[name] = label.get_bbox_patch()
        axes.plot(box.x, box.y)  # so that the axes reach it
    for path in arrows.split():
        names = path.split(">")
        for start, end in zip(names, names[1:], strict=False):
            ends = {"patchA": patches[start], "patchB": patches[end]}
            line = {"arrowstyle": "-|>", "color": "dimgrey", **ends}
            axes.annotate("", boxes[end][:2], boxes[start][:2], arrowprops=line)
    axes.margins(0.08, 0.14)
    return figure


def inbiased_diagram() -> Figure:
    boxes = {
        "x": Box(0, 2, "Images x"),
        "edges": Box(0, 0, "Edges x_ib\n(Algorithm 1)"),
        "rgb": Box(1, 2, "RGB network\n(the one kept)", NETWORK),
        "shape": Box(1, 0, "ShapeNet", NETWORK),
        "z": Box(2, 2, "Features z"),
        "z_ib": Box(2, 0, "Features z_ib"),
        "logits": Box(3, 2, "Logits"),
        "logits_ib": Box(3, 0, "Logits"),
        "features": Box(2, 1, "Feature alignment\nEq. 2, times gamma", LOSS),
        "decisions": Box(3, 1, "Decision alignment\nEq. 1, times lambda", LOSS),
        "ce": Box(4, 2, "Cross-entropy", LOSS),
        "ce_ib": Box(4, 0, "Cross-entropy", LOSS),
    }
    arrows = "x>rgb>z>logits>ce x>edges>shape>z_ib>logits_ib>ce_ib"
    arrows += " z>features z_ib>features logits>decisions logits_ib>decisions"
    return diagram(boxes, arrows, height=3)


def entropic_diagram() -> Figure:
    boxes = {
        "x": Box(0, 1.5, "Images\nx1, x2"),
        "C0": Box(1, 3, "First classifier C0", NETWORK),
        "E": Box(1, 1.5, "Encoder E", NETWORK),
        "D": Box(2, 2, "Decoder D", NETWORK),
        "Cf": Box(3.1, -0.1, "Final classifier Cf\n(the one kept)", NETWORK),
        "ce0": Box(2, 3.6, "Cross-entropy", LOSS),
        "redrawn": Box(3.1, 3.2, "x1 redrawn\nE(x1), F0(x1)"),
        "hybrid": Box(3.1, 2.1, "Hybrid\nE(x1), F0(x2)"),
        "entropic": Box(3.1, 1, "Entropic image\nE(x1), F0(x1)"),
        "alpha": Box(4.5, 3.2, "Eq. 1: near x1", LOSS),
        "beta": Box(4.5, 2.1, "Eq. 1: has x1's code,\nand is x2 to C0", LOSS),
        "eps": Box(4.5, 1, "Eq. 2: leaves Cf unsure, is near\nthe hybrid, has x1's code", LOSS),
        "cef": Box(4.5, -0.1, "Cross-entropy", LOSS),
    }
    arrows = "x>C0>D x>E>D C0>ce0 x>Cf>cef D>redrawn>alpha D>hybrid>beta D>entropic>eps entropic>Cf"
    return diagram(boxes, arrows, height=4)
