"""The five hyperspectral scenes that the literature compares on."""

from dataclasses import replace
from pathlib import Path

from capsule_zoo import Dataset
from capsule_zoo.scenes import ReadOptions, Scene, open_scene
from capsule_zoo_datasets.download import CLASSES, DownloadedDataset


class IndianPines(Dataset):
    """Farmland in Indiana from AVIRIS: 145 x 145 x 200, 16 classes. Bundled.

    Baumgardner, Biehl and Landgrebe, Purdue University (2015), doi:10.4231/R7RX991C, CC BY 3.0.
    """

    stands_in_for = "indian_pines.h5"

    def fetch(self) -> list[Path]:
        return [Path(__file__).parent / "data" / self.stands_in_for]

    def load(self) -> Scene:
        return open_scene(self.fetch()[0])


class _HostedScene(DownloadedDataset):
    """A cube and its ground truth as two MATLAB files from the University of the Basque Country."""

    def load(self) -> Scene:
        cube, labels = self.fetch()
        scene = open_scene(cube, ReadOptions(labels=str(labels)))
        return replace(scene, class_names=dict(enumerate(CLASSES[self.name], 1)))


class PaviaUniversity(_HostedScene):
    """A campus in Italy from ROSIS: 610 x 340 x 103, 9 classes.

    Provided by Paolo Gamba, University of Pavia.
    """

    name = "pavia-university"


class Salinas(_HostedScene):
    """Vegetables and vineyards in California from AVIRIS: 512 x 217 x 204, 16 classes.

    Taken by NASA/JPL.
    """

    name = "salinas"


class KSC(_HostedScene):
    """Wetland at Kennedy Space Center from AVIRIS: 512 x 614 x 176, 13 classes.

    Provided by the University of Texas at Austin.
    """

    name = "ksc"


class Botswana(_HostedScene):
    """The Okavango Delta from Hyperion: 1476 x 256 x 145, 14 classes.

    Provided by the University of Texas at Austin.
    """

    name = "botswana"
