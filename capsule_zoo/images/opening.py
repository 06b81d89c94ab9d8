"""Opening a user's own images."""

from collections.abc import Sequence

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath, user_path
from capsule_zoo.images.archives import holds_images, read_archive
from capsule_zoo.images.folders import PICTURE_SUFFIXES, is_picture, list_files, read_pictures
from capsule_zoo.images.sets import ImageData
from capsule_zoo.scenes.io.band_files import holds_bands


def is_image_source(path: StrPath) -> bool:
    """Whether ``path`` is a folder of pictures, one picture, or an ``.npz`` of images."""
    path = user_path(path)
    if path.is_dir():
        return any(is_picture(file) for file in list_files(path)) and not holds_bands(path)
    if path.suffix.lower() == ".npz":
        return holds_images(path)
    return path.is_file() and path.suffix.lower() in PICTURE_SUFFIXES


def open_images(
    path: StrPath,
    *,
    need_labels: bool = True,
    channels: int | None = None,
    size: int | Sequence[int] | None = None,
) -> ImageData:
    """Read a folder of pictures, one picture, or an ``.npz``.

    Args:
        path: A folder has a folder per class, optionally under ``train`` and ``test``.
        need_labels: If false, labels are not read, and ``train`` holds every image with its name.
        channels: The number that a trained model takes. Grey is converted to and from colour
            where nothing is lost.
        size: The side, or height and width, to resize picture files to. By default they must agree.
    """
    path = user_path(path)
    if size is not None:
        size = (size, size) if isinstance(size, int) else (size[0], size[1])
    if size is not None and min(size) < 1:
        raise InputError(f"The image size must be at least 1x1, but got {size[0]}x{size[1]}.")
    if path.is_dir() or path.suffix.lower() != ".npz":
        return read_pictures(path, need_labels=need_labels, channels=channels, size=size)
    data = read_archive(path, need_labels=need_labels, channels=channels)
    _, height, width = data.input_shape
    if size not in (None, (height, width)):
        raise InputError(
            f"{path}: its images are {height}x{width}, and only picture files are resized. "
            "Resize the arrays, or leave the image size out."
        )
    return data
