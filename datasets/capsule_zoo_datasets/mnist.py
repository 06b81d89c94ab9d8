"""MNIST, and the data set of clothes in the same format."""

from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo_datasets.download import DownloadedDataset
from capsule_zoo_datasets.idx import read_labelled


class MNIST(DownloadedDataset):
    """Handwritten digits, 28x28: 60,000 to train on and 10,000 to test.

    By Y. LeCun, C. Cortes and C. J. C. Burges, from NIST Special Databases 1 and 3.
    """

    name = "mnist"
    classes = "0; 1; 2; 3; 4; 5; 6; 7; 8; 9"

    def load(self) -> ImageData:
        paths, names = self.fetch(), dict(enumerate(self.classes.split("; ")))
        parts = (read_labelled(*files, (28, 28), len(names)) for files in (paths[:2], paths[2:]))
        train, test = (ImageSet(images[:, None], labels) for images, labels in parts)
        return ImageData(train, {"test": test}, tuple(names), names, self.name)


class FashionMNIST(MNIST):
    """Ten kinds of clothing, 28x28: 60,000 to train on and 10,000 to test.

    By H. Xiao, K. Rasul and R. Vollgraf of Zalando Research (2017), arXiv:1708.07747.
    """

    name = "fashion-mnist"
    classes = "T-shirt/top; Trouser; Pullover; Dress; Coat; Sandal; Shirt; Sneaker; Bag; Ankle boot"
