"""Hyperspectral scenes, and what a reader of them needs. Importing this does not import torch."""

from capsule_zoo.scenes.inspection import inspect_scene
from capsule_zoo.scenes.io.arrays import FileArray
from capsule_zoo.scenes.io.reader import Reader, ReadOptions, Variable
from capsule_zoo.scenes.opening import open_scene
from capsule_zoo.scenes.saving import convert_scene
from capsule_zoo.scenes.scene import Scene

__all__ = [
    "FileArray",
    "ReadOptions",
    "Reader",
    "Scene",
    "Variable",
    "convert_scene",
    "inspect_scene",
    "open_scene",
]
