"""The five hyperspectral scenes that the literature compares on."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from capsule_zoo import Dataset
from capsule_zoo.scenes import ReadOptions, Scene, open_scene
from capsule_zoo_datasets.download import RemoteFile, obtain

_HOST = "https://www.ehu.eus/ccwintco/uploads/"
_HUB = "https://huggingface.co/datasets/"
_HYBRIDSN = "https://raw.githubusercontent.com/gokriznastic/HybridSN/master/data/{}"
_PAVIA = (_HUB + "danaroth/pavia/resolve/8582000f3769db8e19720efabd0692ad2edfde41/{}", _HYBRIDSN)
_SALINAS = (
    "https://zenodo.org/records/15771735/files/{}",
    _HUB + "danaroth/salinas/resolve/main/{}",
    _HYBRIDSN,
)
_KSC = _HUB + "Tanishq165/HSI_Datasets/resolve/main/KSC/"
_BOTSWANA = (_HUB + "danaroth/botswana/resolve/main/{}",)


def _hosted(path: str, sha256: str, mirrors: tuple[str, ...]) -> RemoteFile:
    """In a mirror's address, ``{}`` stands for the file's name."""
    name = path.rpartition("/")[2]
    return RemoteFile(_HOST + path, f"sha256:{sha256}", tuple(url.format(name) for url in mirrors))


class IndianPines(Dataset):
    """Farmland in Indiana from AVIRIS: 145 x 145 x 200, 16 classes. Bundled.

    Baumgardner, Biehl and Landgrebe, Purdue University (2015), doi:10.4231/R7RX991C, CC BY 3.0.
    """

    stands_in_for = "indian_pines.h5"

    def fetch(self) -> list[Path]:
        return [Path(__file__).parent / "data" / self.stands_in_for]

    def load(self) -> Scene:
        return open_scene(self.fetch()[0])


class _HostedScene(Dataset):
    """A cube and its ground truth as two MATLAB files from the University of the Basque Country."""

    name: ClassVar[str]
    files: ClassVar[tuple[RemoteFile, RemoteFile]]
    classes: ClassVar[str]

    def fetch(self) -> list[Path]:
        return obtain(self.name, self.files, self.data_dir)

    def load(self) -> Scene:
        cube, labels = self.fetch()
        scene = open_scene(cube, ReadOptions(labels=str(labels)))
        return replace(scene, class_names=dict(enumerate(self.classes.split("; "), 1)))


class PaviaUniversity(_HostedScene):
    """A campus in Italy from ROSIS: 610 x 340 x 103, 9 classes.

    Provided by Paolo Gamba, University of Pavia.
    """

    name = "pavia-university"
    files = (
        _hosted(
            "e/ee/PaviaU.mat",
            "28447fa87f7a5797845e9a189c0da85e23b1d06a4ba7361e5ff44efbf834d2fb",
            _PAVIA,
        ),
        _hosted(
            "5/50/PaviaU_gt.mat",
            "23f6a426928f9b32984adffe659e29f554f9fb6c93b5a107528d308d5087a829",
            _PAVIA,
        ),
    )
    classes = (
        "Asphalt; Meadows; Gravel; Trees; Painted metal sheets; Bare soil; Bitumen; "
        "Self-blocking bricks; Shadows"
    )


class Salinas(_HostedScene):
    """Vegetables and vineyards in California from AVIRIS: 512 x 217 x 204, 16 classes.

    Taken by NASA/JPL.
    """

    name = "salinas"
    files = (
        _hosted(
            "a/a3/Salinas_corrected.mat",
            "5ec1c0d22f56d18ecd336f8e35735863c0f160682e04e0c18ef3f89a3334d87d",
            _SALINAS,
        ),
        _hosted(
            "f/fa/Salinas_gt.mat",
            "ecfab4d31ef5553f097943235d8ea502038eb4a2067b2ad10b33e37c949955e2",
            _SALINAS,
        ),
    )
    classes = (
        "Broccoli green weeds 1; Broccoli green weeds 2; Fallow; Fallow rough plow; "
        "Fallow smooth; Stubble; Celery; Grapes untrained; Soil vineyard develop; "
        "Corn senesced green weeds; Lettuce romaine 4 weeks; Lettuce romaine 5 weeks; "
        "Lettuce romaine 6 weeks; Lettuce romaine 7 weeks; Vineyard untrained; "
        "Vineyard vertical trellis"
    )


class KSC(_HostedScene):
    """Wetland at Kennedy Space Center from AVIRIS: 512 x 614 x 176, 13 classes.

    Provided by the University of Texas at Austin.
    """

    name = "ksc"
    files = (
        _hosted(
            "2/26/KSC.mat",
            "b1ad011cfdb65c853e4f9f6108ca4774467d87f90a5c23b74ff3a2984a3b4786",
            (_KSC + "KSC_data.mat",),
        ),
        _hosted(
            "a/a6/KSC_gt.mat",
            "a1d6ab9293691006bd4d9742d1a1e1c141b1aaa5fbc5fa128b33c1d09038510b",
            (_KSC + "KSC_gt.mat",),
        ),
    )
    classes = (
        "Scrub; Willow swamp; Cabbage palm hammock; Cabbage palm/oak hammock; Slash pine; "
        "Oak/broadleaf hammock; Hardwood swamp; Graminoid marsh; Spartina marsh; Cattail marsh; "
        "Salt marsh; Mud flats; Water"
    )


class Botswana(_HostedScene):
    """The Okavango Delta from Hyperion: 1476 x 256 x 145, 14 classes.

    Provided by the University of Texas at Austin.
    """

    name = "botswana"
    files = (
        _hosted(
            "7/72/Botswana.mat",
            "f1603903c844cdc2980550b0180688e8e1a72d4292595d1120e1dec2a80a91c7",
            _BOTSWANA,
        ),
        _hosted(
            "5/58/Botswana_gt.mat",
            "668394905e10e629c16584bfd02b0f533b96d6ba18a63274a94ff3a77126a887",
            _BOTSWANA,
        ),
    )
    classes = (
        "Water; Hippo grass; Floodplain grasses 1; Floodplain grasses 2; Reeds; Riparian; "
        "Firescar; Island interior; Acacia woodlands; Acacia shrublands; Acacia grasslands; "
        "Short mopane; Mixed mopane; Exposed soils"
    )
