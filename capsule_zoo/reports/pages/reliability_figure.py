"""The reliability diagram of a run on a scene."""

from collections.abc import Mapping
from typing import Any

from capsule_zoo.evaluation.reliability import measure_reliability
from capsule_zoo.maps.colours import BLUE, ORANGE
from capsule_zoo.reports.pages.rendering import Line, line_chart
from capsule_zoo.runs.classifier import Classifier, SceneClassifier

# A bin with fewer answers is too noisy to draw. It still counts in the error.
FEWEST_DRAWN = 10
_CURVES = {
    "map": ("confidence", BLUE),
    "refined": ("confidence, refined", "#2e9e5b"),
    "raw_scores": ("raw scores", ORANGE),
    "held_out": ("held-out training pixels", BLUE),
}


def lay_out_reliability(classifier: Classifier, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Chart the test pixels' reliability or, if there are none, that of the training folds."""
    found = metrics.get("reliability", {})
    if not found and isinstance(classifier, SceneClassifier) and classifier.gauge.is_fitted:
        found = {"held_out": measure_reliability(*classifier.gauge.held_out.cpu().numpy().T)}
    lines, rows = [Line("ideal", [0, 100], [0, 100], "#b4b8be")], {}
    for key, (name, colour) in _CURVES.items():
        if key in found:
            bins = [row for row in found[key]["bins"] if row["samples"] >= FEWEST_DRAWN]
            across, up = ([100 * row[axis] for row in bins] for axis in ("confidence", "accuracy"))
            lines.append(Line(name, across, up, colour))
            rows[name] = found[key]
    layout = {"rows": rows, "is_tested": "held_out" not in found, "fewest": FEWEST_DRAWN}
    return found and layout | {"chart": line_chart(lines)}
