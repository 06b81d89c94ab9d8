import pytest
import torch

import capsule_zoo as cz
from capsule_zoo_datasets.digits import Digits
from capsule_zoo_plugins.model.efficient_capsnet import EfficientCapsNet


@torch.no_grad()
def test_the_mnist_weights_read_other_digits(tmp_path):
    model, digits = cz.create_model("efficient-capsnet", pretrained=True), Digits().load()
    images, labels = torch.from_numpy(digits.train.images[:200]), digits.train.labels[:200]
    scores = model(images).scores
    assert (scores.argmax(dim=1).numpy() == labels).mean() > 0.8
    loaded = cz.load(cz.save(model, tmp_path / "model.safetensors"))
    torch.testing.assert_close(loaded(images[:5]).scores, scores[:5])
    assert len(loaded.earlier[0].signatures) == 60_000


def test_other_classes_get_a_new_head_on_the_same_features():
    digits, letters = (
        cz.create_model("efficient-capsnet", pretrained=True, num_classes=n) for n in (10, 26)
    )
    assert letters(torch.rand(2, 1, 28, 28)).scores.shape == (2, 26)
    torch.testing.assert_close(letters.primary.state_dict(), digits.primary.state_dict())
    with pytest.raises(cz.InputError, match="no pretrained weights"):
        cz.create_model("baseline-cnn", pretrained=True)


@pytest.mark.exhaustive
def test_the_mnist_weights_score_what_the_manual_says(public_data):
    tested = cz.evaluate(EfficientCapsNet.pretrained_file, data_dir=public_data / "mnist")
    assert tested["test"]["overall_accuracy"] == pytest.approx(0.9964, abs=2e-4)
