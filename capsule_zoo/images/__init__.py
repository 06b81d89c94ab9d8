"""Sets of images, and what a data set of them needs."""

from capsule_zoo.images.arrays import as_images
from capsule_zoo.images.sets import ImageData, ImageSet
from capsule_zoo.training.batches import Batch

__all__ = ["Batch", "ImageData", "ImageSet", "as_images"]
