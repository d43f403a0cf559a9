"""The figures that the two papers publish, in percent, by table, row and column.

InBiaseD's Table 2 repeats cells of its Tables 8 to 10. Its Table 6, and the PGD-10 column of its
Table 1, are not copied here. The papers' other tables list settings.
"""

Figures = dict[str, dict[str, float]]  # row -> column -> figure

# The columns that are data sets
C10, C100, STL, TINY, PART = "cifar10", "cifar100", "stl10", "tiny-imagenet", "part-imagenet"
R, C, BLURRY, A = "imagenet-r", "imagenet-c", "imagenet-blurry", "imagenet-a"
TINTED, FG, BG, BOTH = "tinted-stl10", "colored-mnist-fg", "colored-mnist-bg", "colored-mnist-both"
MEAN, COLORED, LOCATED = "colored-mnist-mean", "colored-patch-cifar10", "located-patch-cifar10"

# Gowda et al., 2022

INBIASED_1: Figures = {
    "Madry, Baseline": {"Clean": 40.33, "PGD-20": 19.69, "PGD-100": 18.96},
    "Madry, InBiaseD": {"Clean": 42.18, "PGD-20": 21.36, "PGD-100": 20.79},
    "TRADES, Baseline": {"Clean": 45.90, "PGD-20": 18.80, "PGD-100": 18.12},
    "TRADES, InBiaseD": {"Clean": 47.35, "PGD-20": 20.51, "PGD-100": 19.86},
}

INBIASED_5: Figures = {
    "Baseline": {
        "Radius 0": 62.20,
        "Radius 1": 29.20,
        "Radius 2": 15.66,
        "Radius 3": 5.65,
        "Radius 4": 1.88,
    },
    "InBiaseD": {
        "Radius 0": 65.66,
        "Radius 1": 33.78,
        "Radius 2": 18.78,
        "Radius 3": 7.34,
        "Radius 4": 2.51,
    },
}

INBIASED_7: Figures = {
    "Baseline": {
        "eps 0": 62.20,
        "eps 0.25": 49.00,
        "eps 0.5": 36.12,
        "eps 1": 15.75,
        "eps 2": 2.43,
        "eps 4": 0.23,
    },
    "InBiaseD": {
        "eps 0": 65.66,
        "eps 0.25": 54.29,
        "eps 0.5": 44.02,
        "eps 1": 24.87,
        "eps 2": 6.52,
        "eps 4": 0.79,
    },
}

INBIASED_8: Figures = {
    "Baseline": {C10: 95.43, C100: 78.35, STL: 81.02, TINY: 62.20, PART: 82.32},
    "Baseline (Shape)": {C10: 85.19, C100: 61.23, STL: 77.76, TINY: 48.98, PART: 74.07},
    "SelfDistil": {C10: 95.50, C100: 79.38, STL: 82.54, TINY: 64.10, PART: 80.06},
    "DeepEnsemble": {C10: 95.95, C100: 79.97, STL: 82.80, TINY: 65.40, PART: 81.76},
    "ShapeNet": {C10: 89.23, C100: 63.68, STL: 80.85, TINY: 52.73, PART: 78.12},
    "InBiaseD": {C10: 95.45, C100: 80.20, STL: 84.68, TINY: 65.66, PART: 85.16},
    "InBiaseD ensemble": {C10: 94.61, C100: 77.78, STL: 84.90, TINY: 64.23, PART: 83.50},
}

INBIASED_9: Figures = {
    "Baseline": {R: 15.07, C: 21.89, BLURRY: 34.29, A: 2.31},
    "Baseline (Shape)": {R: 5.18, C: 16.59, BLURRY: 12.50, A: 1.72},
    "SelfDistil": {R: 15.17, C: 21.66, BLURRY: 34.54, A: 2.43},
    "DeepEnsemble": {R: 16.51, C: 23.85, BLURRY: 36.30, A: 2.53},
    "ShapeNet": {R: 4.47, C: 17.49, BLURRY: 12.90, A: 1.66},
    "InBiaseD": {R: 17.52, C: 23.37, BLURRY: 33.65, A: 2.74},
    "InBiaseD ensemble": {R: 13.74, C: 22.94, BLURRY: 30.53, A: 2.34},
}

INBIASED_10: Figures = {
    "Baseline": {TINTED: 14.67, FG: 9.89, BG: 9.88, BOTH: 12.41},
    "Baseline (Shape)": {TINTED: 77.75, FG: 65.73, BG: 66.50, BOTH: 66.86},
    "SelfDistil": {TINTED: 13.65, FG: 9.92, BG: 10.31, BOTH: 13.21},
    "DeepEnsemble": {TINTED: 14.54, FG: 12.89, BG: 11.06, BOTH: 14.21},
    "ShapeNet": {TINTED: 65.94, FG: 65.28, BG: 65.57, BOTH: 60.26},
    "InBiaseD": {TINTED: 57.34, FG: 57.31, BG: 33.83, BOTH: 20.53},
    "InBiaseD ensemble": {TINTED: 77.11, FG: 65.40, BG: 54.00, BOTH: 63.59},
}

INBIASED_10_CELEBA: Figures = {
    "Baseline": {
        "Overall": 66.10,
        "male, not blond": 96.28,
        "female, blond": 93.71,
        "male, blond": 64.26,
        "female, not blond": 35.84,
    },
    "Baseline (Shape)": {
        "Overall": 55.90,
        "male, not blond": 41.15,
        "female, blond": 71.45,
        "male, blond": 36.11,
        "female, not blond": 63.70,
    },
    "SelfDistil": {
        "Overall": 68.36,
        "male, not blond": 95.94,
        "female, blond": 70.84,
        "male, blond": 64.44,
        "female, not blond": 31.16,
    },
    "DeepEnsemble": {
        "Overall": 66.11,
        "male, not blond": 96.89,
        "female, blond": 94.89,
        "male, blond": 63.70,
        "female, not blond": 35.12,
    },
    "ShapeNet": {
        "Overall": 54.22,
        "male, not blond": 65.56,
        "female, blond": 61.49,
        "male, blond": 56.38,
        "female, not blond": 43.57,
    },
    "InBiaseD": {
        "Overall": 71.78,
        "male, not blond": 97.50,
        "female, blond": 95.67,
        "male, blond": 70.19,
        "female, not blond": 45.90,
    },
    "InBiaseD ensemble": {
        "Overall": 74.22,
        "male, not blond": 95.82,
        "female, blond": 92.84,
        "male, blond": 69.72,
        "female, not blond": 43.81,
    },
}

# Duboudin et al., 2022

ENTROPIC_1: Figures = {
    "Standard training": {MEAN: 18.8, COLORED: 10.3, LOCATED: 10.0, "bar": 49.1},
    "Dropout": {MEAN: 14.6, COLORED: 11.0, LOCATED: 10.1, "bar": 49.4},
    "Dropout, orthogonality": {MEAN: 10.2, COLORED: 10.0, LOCATED: 10.0, "bar": 48.0},
    "Dropout, covariance": {MEAN: 27.2, COLORED: 21.6, LOCATED: 26.3, "bar": 28.0},
    "Jigsaw": {MEAN: 21.5, COLORED: 17.8, LOCATED: 12.1, "bar": 49.8},
    "Spectral Decoupling": {MEAN: 24.5, COLORED: 10.4, LOCATED: 10.2, "bar": 44.5},
    "RSC": {MEAN: 12.5, COLORED: 10.0, LOCATED: 10.0, "bar": 50.2},
    "LfF": {MEAN: 9.8, COLORED: 10.2, LOCATED: 10.6, "bar": 54.3},
    "JTT": {MEAN: 12.5, COLORED: 10.4, LOCATED: 10.0, "bar": 50.2},
    "LDD": {MEAN: 14.8, COLORED: 10.0, LOCATED: 10.2, "bar": 53.6},
    "Entropic": {MEAN: 97.3, COLORED: 78.9, LOCATED: 75.6, "bar": 54.4},
    "Plain, on unbiased images": {MEAN: 99.4, COLORED: 77.4, LOCATED: 77.4},
}

ENTROPIC_2: Figures = {
    "No disentanglement, eps 0.0001": {MEAN: 67.1, COLORED: 63.5, LOCATED: 12.1},
    "No disentanglement, eps 0.001": {MEAN: 63.6, COLORED: 69.3, LOCATED: 53.5},
    "No disentanglement, eps 0.01": {MEAN: 31.2, COLORED: 62.7, LOCATED: 60.3},
    "No disentanglement, eps 0.1": {MEAN: 49.1, COLORED: 35.7, LOCATED: 22.4},
    "No disentanglement, eps 1": {MEAN: 25.6, COLORED: 14.4, LOCATED: 16.0},
    "No entropy": {MEAN: 97.7, COLORED: 16.0, LOCATED: 17.3},
    "Entropic": {MEAN: 98.4, COLORED: 69.2, LOCATED: 67.3},
}

ENTROPIC_3: Figures = {
    "Standard training": {MEAN: 99.2},
    "LfF": {MEAN: 63.9},
    "JTT": {MEAN: 99.3},
    "LDD": {MEAN: 99.1},
    "Entropic": {MEAN: 99.0},
}

ENTROPIC_5: Figures = {
    "Standard training": {MEAN: 27.2, COLORED: 13.2, LOCATED: 15.5},
    "Dropout": {MEAN: 43.0, COLORED: 15.8, LOCATED: 15.2},
    "Dropout, orthogonality": {MEAN: 36.5, COLORED: 15.6, LOCATED: 24.0},
    "Dropout, covariance": {MEAN: 34.9, COLORED: 14.8, LOCATED: 20.9},
    "Jigsaw": {MEAN: 65.9, COLORED: 22.0, LOCATED: 21.3},
    "Spectral Decoupling": {MEAN: 49.1, COLORED: 30.5, LOCATED: 29.1},
    "RSC": {MEAN: 45.0, COLORED: 14.5, LOCATED: 11.4},
    "LfF": {MEAN: 23.9, COLORED: 14.8, LOCATED: 15.3},
    "JTT": {MEAN: 29.2, COLORED: 15.4, LOCATED: 16.1},
    "LDD": {MEAN: 12.2, COLORED: 14.2, LOCATED: 10.0},
    "Entropic": {MEAN: 98.4, COLORED: 69.2, LOCATED: 67.3},
    "Plain, on unbiased images": {MEAN: 99.2, COLORED: 72.8, LOCATED: 72.8},
}

ENTROPIC_6: Figures = {
    "Standard training": {MEAN: 65.9, COLORED: 18.1, LOCATED: 27.1},
    "Dropout": {MEAN: 67.3, COLORED: 17.3, LOCATED: 22.9},
    "Dropout, orthogonality": {MEAN: 68.0, COLORED: 26.8, LOCATED: 27.5},
    "Dropout, covariance": {MEAN: 59.6, COLORED: 22.9, LOCATED: 17.0},
    "Jigsaw": {MEAN: 72.9, COLORED: 23.6, LOCATED: 20.8},
    "Spectral Decoupling": {MEAN: 49.6, COLORED: 30.4, LOCATED: 29.0},
    "RSC": {MEAN: 72.8, COLORED: 17.7, LOCATED: 14.9},
    "LfF": {MEAN: 94.8, COLORED: 37.7, LOCATED: 40.4},
    "JTT": {MEAN: 94.1, COLORED: 30.5, LOCATED: 40.7},
    "LDD": {MEAN: 98.2, COLORED: 67.6, LOCATED: 69.4},
    "Entropic": {MEAN: 97.6, COLORED: 68.9, LOCATED: 64.7},
}

# The validation images are the test images with the training set's shortcut.

ENTROPIC_5_VALIDATION: Figures = {
    "Standard training": {MEAN: 100.0, COLORED: 100.0, LOCATED: 100.0},
    "Dropout": {MEAN: 100.0, COLORED: 100.0, LOCATED: 100.0},
    "Dropout, orthogonality": {MEAN: 100.0, COLORED: 100.0, LOCATED: 100.0},
    "Dropout, covariance": {MEAN: 100.0, COLORED: 100.0, LOCATED: 100.0},
    "Jigsaw": {MEAN: 98.3, COLORED: 97.7, LOCATED: 99.7},
    "Spectral Decoupling": {MEAN: 99.6, COLORED: 95.4, LOCATED: 96.9},
    "RSC": {MEAN: 99.7, COLORED: 95.8, LOCATED: 100.0},
    "LfF": {MEAN: 100.0, COLORED: 100.0, LOCATED: 100.0},
    "JTT": {MEAN: 100.0, COLORED: 100.0, LOCATED: 100.0},
    "LDD": {MEAN: 100.0, COLORED: 100.0, LOCATED: 100.0},
    "Entropic": {MEAN: 99.9, COLORED: 94.3, LOCATED: 97.9},
}

ENTROPIC_6_VALIDATION: Figures = {
    "Standard training": {MEAN: 99.4, COLORED: 99.1, LOCATED: 99.2},
    "Dropout": {MEAN: 99.4, COLORED: 99.2, LOCATED: 99.3},
    "Dropout, orthogonality": {MEAN: 99.4, COLORED: 99.0, LOCATED: 99.1},
    "Dropout, covariance": {MEAN: 99.4, COLORED: 99.14, LOCATED: 99.2},
    "Jigsaw": {MEAN: 98.0, COLORED: 95.8, LOCATED: 98.5},
    "Spectral Decoupling": {MEAN: 98.8, COLORED: 95.3, LOCATED: 96.9},
    "RSC": {MEAN: 98.6, COLORED: 96.3, LOCATED: 99.2},
    "LfF": {MEAN: 98.7, COLORED: 89.8, LOCATED: 87.3},
    "JTT": {MEAN: 99.8, COLORED: 98.6, LOCATED: 98.7},
    "LDD": {MEAN: 99.5, COLORED: 86.1, LOCATED: 86.5},
    "Entropic": {MEAN: 99.8, COLORED: 88.0, LOCATED: 95.9},
}
