"""MNIST, and the data set of clothes in the same format."""

from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo_datasets.download import CLASSES, DownloadedDataset
from capsule_zoo_datasets.idx import read_labelled


class MNIST(DownloadedDataset):
    """Handwritten digits, 28x28: 60,000 to train on and 10,000 to test.

    By Y. LeCun, C. Cortes and C. J. C. Burges, from NIST Special Databases 1 and 3.
    """

    name = "mnist"

    def load(self) -> ImageData:
        paths, names = self.fetch(), dict(enumerate(CLASSES[self.name]))
        parts = (read_labelled(paths[at], paths[at + 1], (28, 28), len(names)) for at in (0, 2))
        train, test = (ImageSet(images[:, None], labels) for images, labels in parts)
        return ImageData(train, {"test": test}, tuple(names), names, self.name)


class FashionMNIST(MNIST):
    """Ten kinds of clothing, 28x28: 60,000 to train on and 10,000 to test.

    By H. Xiao, K. Rasul and R. Vollgraf of Zalando Research (2017), arXiv:1708.07747.
    """

    name = "fashion-mnist"
