"""What ``train`` settles or refuses before it writes a file."""

import numpy as np
import pytest
from PIL import Image

import capsule_zoo as cz
from capsule_zoo import registry
from capsule_zoo._base import memory
from support.images import TINY_CNN
from support.runs import SMALL_IMAGES


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, own_registry):
    monkeypatch.chdir(tmp_path)


def write_pictures(folder, side):
    pictures = np.random.default_rng(0).integers(0, 256, (6, side, side), np.uint8)
    for index, picture in enumerate(pictures):
        (folder / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / str(index % 2) / f"{index}.png")


def test_a_route_that_ignores_an_option_of_this_run_is_refused(scene_file, tmp_path):
    class Forgetful(registry.load_component("routing", "dynamic")):
        def route(self, sweep, inputs):
            asked, self.iterations = self.iterations, 3
            routed = super().route(sweep, inputs)
            self.iterations = asked
            return routed

    with pytest.raises(cz.InputError, match="route.*forward"):
        cz.train(scene_file, routing=Forgetful, options={"routing.iterations": 1}, out="run")
    assert not list(tmp_path.iterdir())


def test_a_rate_factor_for_no_parameter_is_refused():
    class Misspelt(registry.load_component("model", "baseline-cnn")):
        def __init__(self, input_shape, num_classes, parts):
            super().__init__(input_shape, num_classes, parts)
            self.rate_factors["haed.weight"] = 50

    with pytest.raises(cz.InputError, match="haed.weight"):
        cz.train("digits", model=Misspelt, frontend=TINY_CNN["frontend"], out="run")


def test_batches_beyond_memory_are_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "total_memory", lambda: 60 << 20)
    with pytest.raises(cz.InputError, match="batches of 1,000 samples.*--batch-size"):
        cz.train(
            "digits",
            routing="em",
            options=SMALL_IMAGES,
            batch_size=1000,
            backend="reference",
            device="cpu",
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_small", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_large_pictures_get_a_size_that_the_run_keeps(tmp_path, monkeypatch, is_small):
    if is_small:
        monkeypatch.setattr("capsule_zoo.images.opening._STEP_BYTES", 5 * 10**7)
    write_pictures(tmp_path / "photos", 300)
    run = cz.train("photos", options=SMALL_IMAGES if is_small else {}, epochs=1, out="run")
    model = cz.load(run)
    assert tuple(model.config["data"]["image_size"]) == model.input_shape[1:] < (300, 300)
    assert cz.evaluate(run)["test"] == run.metrics["test"]
    assert sum(row["images"] for row in cz.predict(run, "photos/0", out="a.csv")["classes"]) == 3


def test_a_folder_of_pictures_is_not_passed_over_for_the_data_set_of_its_name(tmp_path, image_run):
    write_pictures(tmp_path / "digits", 28)
    with pytest.raises(cz.InputError, match=r"both a data set and a folder.*\./digits"):
        cz.train("digits")
    assert cz.evaluate(image_run)["data"] == "digits"


def test_an_empty_source_does_not_mean_the_default_data():
    with pytest.raises(cz.InputError, match="empty"):
        cz.train("")
