"""Write a study's results up: a report with its figures, and a summary for the terminal."""

from .charts import Report
from .figures import STYLE
from .headlines import headlines
from .inputs import Methods
from .markdown import escape
from .notes import carrying_on
from .opening import opening
from .page import write_pages
from .results import Notes, Pictures
from .sections import (
    Paragraphs,
    accuracy_section,
    curves_section,
    ece_section,
    errors_section,
    fourier_section,
    gradcam_section,
    ood_section,
    pgd_section,
    reliance_section,
    shape_bias_section,
    shortcuts_section,
    texture_section,
)
from .tables import accuracy_table


def all_sections(
    report: Report, pictures: Pictures, methods: Methods
) -> dict[str, list[Paragraphs]]:
    """The sections for each key of results.json, in order. None does any work until it is read."""
    cues = report.results.get("reliance", {})
    shifts = report.results.get("ood", {})
    calibrated = report.results.get("ece", {})
    return {
        "accuracy": [accuracy_section(report)],
        "curves": [curves_section(report, methods)],
        "errors": [errors_section(report, pictures)],
        "reliance": [reliance_section(report, pictures, cue) for cue in cues],
        "shortcuts": [shortcuts_section(report, pictures)],
        "ood": [ood_section(report, pictures, shift) for shift in shifts],
        "fourier": [fourier_section(report, pictures)],
        "texture": [texture_section(report, pictures)],
        "shape_bias": [shape_bias_section(report)],
        "pgd": [pgd_section(report)],
        "ece": [ece_section(report, where) for where in calibrated],
        "gradcam": [gradcam_section(report, pictures)],
    }


def not_run(results: Notes) -> list[str]:
    """The last section: the tests that failed or were skipped, if there are any."""
    lines = [f"{name} (failed): {why}" for name, why in results["failed"].items()]
    lines += [f"{name} (skipped): {why}" for name, why in results["skipped"].items()]
    if not lines:
        return []
    bullets = [f"- {escape(line)}" for line in lines]
    return ["## Not run", *bullets]


def write_report(report: Report, pictures: Pictures, methods: Methods) -> None:
    """Write the pages. A section that fails is recorded in the results, and loses no other."""
    import matplotlib  # slow to import

    results = report.results
    paragraphs = opening(report, methods)
    for key, sections in all_sections(report, pictures, methods).items():
        if key not in results:
            continue
        for section in sections:
            with carrying_on(results, f"report on {key}"), matplotlib.rc_context(STYLE):
                paragraphs += section
    paragraphs += not_run(results)
    write_pages(report.outputs, paragraphs)


def print_summary(report: Report) -> None:
    if "accuracy" in report.results:
        models = report.results["accuracy"]["models"]
        print(accuracy_table({name: models[name] for name in report.rows}))
        print()
    print("\n\n".join(headlines(report)))
    print(f"\nThe report is {report.outputs.folder / 'report.html'}")
