"""How far a run's accuracy can be trusted, in sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

FEW_SAMPLES = 20
_MOST_NAMES = 5


def judge_accuracy(metrics: Mapping[str, Any]) -> str:
    """Return the audit's verdict on a scene, or the sampling error of a test on images."""
    test = metrics["test"]
    if "collapsed" in metrics:
        return metrics["collapsed"]
    if test is None:
        return (
            "Every label was used for training, so nothing here says how good the model is. To "
            "find out, train again with a --split that holds some labels back."
        )
    if "leakage" in metrics:
        return metrics["leakage"]["verdict"]
    if "audit" in metrics.get("failed", {}):
        return "The audit failed, so it is not known how much of this accuracy is due to nearness."
    from scipy.stats import binomtest

    right = round(test["overall_accuracy"] * test["samples"])
    low, high = binomtest(right, test["samples"]).proportion_ci(method="wilson")
    text = (
        f"On other images drawn like these {test['samples']:,}, this model's accuracy lies between "
        f"{low:.2%} and {high:.2%} (95% Wilson interval)."
    )
    if test["metric"] != "accuracy":
        return f"{text} An image counts as right only if all of its objects are."
    commonest = max(row["samples"] for row in test["per_class"]) / test["samples"]
    return f"{text} Always answering the commonest class scores {commonest:.2%}."


def list_cautions(metrics: Mapping[str, Any]) -> list[str]:
    """Return what else a reader should know before quoting the accuracy."""
    test = metrics["test"]
    found = [f"No {what}: {cause}" for what, cause in metrics.get("failed", {}).items()]
    if test is None:
        return found
    if untested := [row["name"] for row in test["per_class"] if not row["samples"]]:
        found.append(f"Not tested at all: {_list_some(untested)}.")
    if few := [row["name"] for row in test["per_class"] if 0 < row["samples"] < FEW_SAMPLES]:
        found.append(f"Tested on fewer than {FEW_SAMPLES} samples: {_list_some(few)}.")
    if missed := [row["name"] for row in test["per_class"] if row["accuracy"] == 0]:
        found.append(f"Never recognised: {_list_some(missed)}.")
    if "refined" in metrics:
        found.append(
            "The refiner is given the training labels and their places, so its figures are "
            "listed apart from the network's."
        )
    if metrics.get("leakage", {}).get("preprocessing_saw_unlabelled_pixels"):
        found.append(
            "The preprocessing was fitted on spectra from the whole scene, without their labels; "
            "--inductive keeps it to the training pixels."
        )
    return [*found, "This is one seed. capsule-zoo compare measures the spread over several."]


def _list_some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
