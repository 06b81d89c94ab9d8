"""Class maps and confidence maps: files for GIS, and the picture in a run's folder."""

from capsule_zoo.maps.area import pixel_area
from capsule_zoo.maps.colours import palette
from capsule_zoo.maps.figure import save_map_figure
from capsule_zoo.maps.writers import check_map_path, confidence_writer, list_map_outputs, map_writer

__all__ = [
    "check_map_path",
    "confidence_writer",
    "list_map_outputs",
    "map_writer",
    "palette",
    "pixel_area",
    "save_map_figure",
]
