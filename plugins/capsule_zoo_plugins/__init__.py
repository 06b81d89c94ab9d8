"""The built-in components, and which of them serve where the user names none."""

from pathlib import Path

DEFAULTS = {
    "routing": "dynamic",
    "squash": "standard",
    "loss": "cross-entropy",
    "image model": "original-capsnet",
    "scene model": "hybrid-capsnet",
    "image dataset": "digits",
    "scene dataset": "indian-pines",
    "studies": str(Path(__file__).with_name("studies.toml")),
}
