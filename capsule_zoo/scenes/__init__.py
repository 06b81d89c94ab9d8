"""Hyperspectral scenes, and what a reader of them needs. Importing this does not import torch."""

from capsule_zoo.scenes.bands import to_nanometres
from capsule_zoo.scenes.georeference import crs_from_epsg
from capsule_zoo.scenes.inspection import inspect_scene
from capsule_zoo.scenes.io.arrays import FileArray, RawArray, rearranged
from capsule_zoo.scenes.io.limits import require_memory
from capsule_zoo.scenes.io.read_options import ReadOptions
from capsule_zoo.scenes.io.reader import Reader, Variable
from capsule_zoo.scenes.labels.finding import read_label_map
from capsule_zoo.scenes.opening import open_scene
from capsule_zoo.scenes.saving import convert_scene, save_scene
from capsule_zoo.scenes.scene import Array, Scene

__all__ = [
    "Array",
    "FileArray",
    "RawArray",
    "ReadOptions",
    "Reader",
    "Scene",
    "Variable",
    "convert_scene",
    "crs_from_epsg",
    "inspect_scene",
    "open_scene",
    "read_label_map",
    "rearranged",
    "require_memory",
    "save_scene",
    "to_nanometres",
]
