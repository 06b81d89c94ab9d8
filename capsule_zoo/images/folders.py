"""Pictures on disk: a folder per class, a plain folder, or one file."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.memory import require_memory
from capsule_zoo.images import sets
from capsule_zoo.images.arrays import as_images, match_channels, match_types
from capsule_zoo.images.sets import ImageData
from capsule_zoo.scenes.io.limits import reading

# A lone TIFF is a scene, but in a folder it is a picture like any other.
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".pgm", ".ppm", ".pbm")
_FOLDER_SUFFIXES = (*PICTURE_SUFFIXES, ".tif", ".tiff")
_ORIENTATION = 0x0112


def list_files(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth, in order of name, without hidden ones."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())  # A link back to a folder above would never end.
        visible = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = [name for name in visible if Path(parent, name).resolve() not in seen]
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def is_picture(path: Path) -> bool:
    """Whether a file in a folder of images is one, by its name."""
    return path.suffix.lower() in _FOLDER_SUFFIXES


def read_pictures(
    path: Path, *, need_labels: bool, channels: int | None, size: tuple[int, int] | None
) -> ImageData:
    """Read one picture, or all those under a folder."""
    root = path if path.is_dir() else path.parent
    found = list(list_files(path)) if path.is_dir() else [path]
    files = [file for file in found if is_picture(file)]
    if not files:
        raise InputError(f"{path}: holds no pictures ({' '.join(_FOLDER_SUFFIXES)}).")
    if others := [file for file in found if not is_picture(file)]:
        notice(f"{path}: skipping {len(others)} file(s) that are not pictures, like {others[0]}.")
    names = np.array([_printable_name(file, root) for file in files])
    if not need_labels:
        return sets.without_labels(_stack(files, path, channels, size), names.tolist(), path)
    roles, classes = _roles_and_classes(path, names.tolist())
    images = _stack(files, path, channels, size)
    parts = {}
    for role in dict.fromkeys(roles.tolist()):
        rows = roles == role
        parts[role] = sets.Part(images[rows], classes[rows], tuple(names[rows].tolist()))
    return sets.number_classes(parts, path)


def survey_pictures(folder: Path) -> tuple[list[tuple[int, int]], int]:
    """Return each picture's upright height and width, and the number of classes, from headers."""
    files = [file for file in list_files(folder) if is_picture(file)]
    _, classes = _roles_and_classes(folder, [_printable_name(file, folder) for file in files])
    sizes = []
    for file in files:
        with reading(file), Image.open(file) as picture:
            is_turned = picture.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
            sizes.append(picture.size if is_turned else (picture.height, picture.width))
    return sizes, len(set(classes.tolist()))


def _printable_name(file: Path, root: Path) -> str:
    """Spell the bytes that are not UTF-8 as escapes, so that any table or page can hold them."""
    return os.fsencode(file.relative_to(root).as_posix()).decode("utf-8", "backslashreplace")


def _roles_and_classes(path: Path, names: Sequence[str]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return which part each picture belongs to, and its label, from the folders above it."""
    folders = [name.split("/")[:-1] for name in names]
    tops = sorted({steps[0] for steps in folders if steps})
    nested = [steps[0].lower() in sets.ROLES for steps in folders if len(steps) > 1]
    divided = any(nested) or bool(tops and all(top.lower() in sets.ROLES for top in tops))
    for name, steps in zip(names, folders, strict=True):
        if len(steps) <= divided:
            raise InputError(
                f"{path}: {Path(name)} is in no class's folder, so it has no label. Put each "
                "picture in a folder named after its class, as in cats/1.png or train/cats/1.png."
            )
        if divided and steps[0].lower() not in sets.ROLES:
            raise InputError(
                f"{path}: '{steps[0]}' lies beside a train, validation or test folder, so it is "
                "neither a part nor a class. Move it into one of them, or out of this folder."
            )
    roles = [sets.ROLES[steps[0].lower()] if divided else "train" for steps in folders]
    classes = [steps[int(divided)] for steps in folders]
    return np.array(roles), sets.numbers_if_possible(np.array(classes))


def _stack(
    files: Sequence[Path], path: Path, channels: int | None, size: tuple[int, int] | None
) -> NDArray[Any]:
    sample = _decode(files[0], None)
    height, width = size or sample.shape[1:]
    require_memory(
        2 * len(files) * len(sample) * height * width * sample.itemsize,
        f"{path}, with {len(files):,} pictures of {height}x{width},",
        "Make the pictures smaller: --set data.image_size=32",
    )
    pictures = []
    for file in files:
        pictures.append(_decode(file, size))
        if (shape := pictures[-1].shape)[1:] != (height, width):
            raise InputError(
                f"{file}: is {shape[1]}x{shape[2]} (height x width), but {files[0]} is "
                f"{height}x{width}. Give them one size: --set data.image_size=32"
            )
    if len({len(picture) for picture in pictures}) > 1:
        notice(f"{path}: some pictures are grey and some in colour; reading all as colour.")
        pictures = [np.broadcast_to(picture, (3, height, width)) for picture in pictures]
    return match_channels(np.stack(match_types(pictures)), channels, path)


def _decode(file: Path, size: tuple[int, int] | None) -> NDArray[Any]:
    """Return a picture as a viewer shows it: (1 or 3, height, width), upright, over black."""
    with reading(file), Image.open(file) as opened:
        # A camera's MPO file is a JPEG with previews as further frames.
        frames = 1 if opened.format == "MPO" else getattr(opened, "n_frames", 1)
        picture = ImageOps.exif_transpose(opened)
        picture.load()
    if frames > 1:
        raise InputError(f"{file}: has {frames} frames. Save one picture per file, or use an .npz.")
    if picture.mode.startswith(("I", "F")):
        values = np.asarray(picture)[None]
        # Pillow widens some 16-bit formats to int32.
        if picture.mode == "I" and opened.format in ("PNG", "PPM"):
            values = values.astype(np.uint16)
        values = as_images(values, str(file))[0, 0]
        picture = Image.fromarray(values)
    else:
        mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
        if picture.has_transparency_data:
            black = Image.new("RGBA", picture.size, "black")
            picture = Image.alpha_composite(black, picture.convert("RGBA"))
        picture = picture.convert(mode)
    if size is not None:
        picture = picture.resize(size[::-1], Image.Resampling.BILINEAR)
    return np.moveaxis(np.atleast_3d(np.asarray(picture)), -1, 0)
