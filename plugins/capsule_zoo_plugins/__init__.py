"""The built-in components, and which of them serve where the user names none."""

DEFAULTS = {
    "routing": "dynamic",
    "squash": "standard",
    "loss": "cross-entropy",
    "image model": "original-capsnet",
    "scene model": "hybrid-capsnet",
    "image dataset": "digits",
    "scene dataset": "indian-pines",
}
