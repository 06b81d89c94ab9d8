"""A small scene that can be learnt in seconds, and a writer that is independent of the library."""

import h5py
import numpy as np

from capsule_zoo.scenes.features.preprocessing import Preprocessor
from capsule_zoo.scenes.features.spectra import draw_sample
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.pixels import divide_scenes
from capsule_zoo.scenes.splits.sheets import Sheet


def make_scene(rows=24, cols=31, bands=20, class_ids=(1, 2, 5, 9), *, noise=40.0, seed=0, **extra):
    """Rectangular fields with a smooth spectrum per class, parted by unlabelled lines.

    Each class has several fields. ``extra`` sets other fields of the ``Scene``.
    """
    rng = np.random.default_rng(seed)
    count = len(class_ids)
    field_row = np.arange(rows) * 3 // rows
    field_col = np.arange(cols) * count // cols
    cover = (field_row[:, None] + field_col) % count
    position = np.linspace(0, 1, bands)
    peaks = (np.arange(count)[:, None] + 0.5) / count
    spectra = 2000 + 1500 * np.exp(-(((position - peaks) * count) ** 2))
    cube = spectra[cover] + rng.normal(0, noise, (rows, cols, bands))
    labels = np.asarray(class_ids, dtype=np.int32)[cover]
    labels[np.diff(field_row, prepend=0) > 0] = 0
    labels[:, np.diff(field_col, prepend=0) > 0] = 0
    fields = {
        "cube": cube.clip(1, 65535).astype(np.uint16),
        "labels": labels,
        "class_names": {class_id: f"crop {class_id}" for class_id in class_ids},
        "wavelengths": np.linspace(400, 2400, bands),
        "source": "synthetic",
    }
    return Scene(**fields | extra)


def make_split(spec, scene, **how):
    """Return the split of one scene, and the scene with the labels that go with it."""
    sheet = Sheet(scene)
    divide_scenes(spec, [sheet], **how)
    return sheet.split, sheet.open()


def write_scene(path, scene=None):
    """Write ``scene``, or the default one, in the scene layout, and return ``path``."""
    scene = make_scene() if scene is None else scene
    with h5py.File(path, "w") as file:
        cube = file.create_dataset("cube", data=scene.read())
        for name in ("labels", "wavelengths", "good_bands"):
            if getattr(scene, name) is not None:
                file[name] = getattr(scene, name)
        if scene.class_names:
            file["class_ids"] = list(scene.class_names)
            file["class_names"] = np.array(list(scene.class_names.values()), h5py.string_dtype())
        cube.attrs["scale_factor"], cube.attrs["add_offset"] = scene.scale, scene.offset
        for name in ("nodata", "crs", "transform"):
            if getattr(scene, name) is not None:
                cube.attrs[name] = getattr(scene, name)
    return path


def fit_preprocessor(scene, train, settings):
    sample = draw_sample(scene, train, settings.inductive, 0)
    return Preprocessor(scene.shape[2], settings).fit(scene, sample)
