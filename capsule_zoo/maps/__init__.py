"""Class maps and confidence maps: files for GIS, and the picture in a run's folder."""
