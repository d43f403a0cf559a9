"""Each model's commonest confusions, and pictures of its most confident errors."""

from collections import Counter

from torch import Tensor

from . import Charts, Json, Model, Paragraphs, Study, TestSet, evaluate

CONFUSIONS_LISTED = 3
ERRORS_SHOWN = 8


def list_errors(test: TestSet, model: Model) -> tuple[Json, Tensor]:
    """With the images of the most confident ones."""
    guesses, confidence, _ = test.answers[model]
    by_confidence = confidence.argsort(descending=True, stable=True)
    wrong = by_confidence[~test.hits(model)[by_confidence]]
    answers = [model.classes[guess] for guess in guesses[wrong].tolist()]
    pairs = list(zip(test.class_names(wrong), answers, strict=True))

    errors: Json = {"confusions": [], "most_confident": []}
    for (truth, answer), count in Counter(pairs).most_common(CONFUSIONS_LISTED):
        errors["confusions"].append({"class": truth, "answer": answer, "images": count})
    shown = wrong[:ERRORS_SHOWN]
    for index, (truth, answer) in zip(shown.tolist(), pairs, strict=False):
        error = {
            "image": str(index if test.split.names is None else test.split.names[index]),
            "class": truth,
            "answer": answer,
            "confidence": round(100 * float(confidence[index]), 1),
        }
        errors["most_confident"].append(error)
    return errors, test.images[model.view][shown]


def errors_test(
    study: Study, charts: Charts, shift: str | None = None, name: str = ""
) -> Paragraphs:
    """Of each row's first seed, on the test set or on the shifted set that is called `name`."""
    shifts = study.results.get("ood", {})
    errors: Json = {}
    if shift and name in shifts:
        shifts[name]["errors"] = errors
    elif not shift and "accuracy" in study.results:
        study.results["errors"] = errors
    else:  # the set could not be scored
        return
    if shift in evaluate.CORRUPTED:
        return
    test = evaluate.scored(study, shift)
    lines = []
    gallery = []
    for row, (model, *_) in study.rows.items():
        errors[row], images = list_errors(test, model)
        if row not in charts.drawn or not errors[row]["confusions"]:
            continue
        lines += [[row, *confusion.values()] for confusion in errors[row]["confusions"]]
        titles = []
        for error in errors[row]["most_confident"]:
            answer = f"{charts.label(error['answer'], width=12)} {error['confidence']:.0f}%"
            titles.append(f"{charts.label(error['class'])}\n{evaluate.WRONG} {answer}")
        gallery.append((row, images, titles))
    if gallery:
        file = f"errors-ood-{list(shifts).index(name) + 1}" if shift else "errors"
        yield f"## Errors: {evaluate.escape(name)}" if shift else "## Errors"
        yield evaluate.table(["Model", "True class", "Most often as", "Images"], lines)
        yield "The most confident errors may show a shortcut, or a wrong label. See results.json."
        yield charts.gallery(file, gallery)
