"""``train`` on arrays, data sets, modules, optimisers and callbacks; and ``save``."""

import csv
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision.datasets import ImageFolder

import capsule_zoo as cz
from capsule_zoo import registry
from capsule_zoo.workflows import writing
from support.images import TINY_CNN, stripes
from support.runs import QUICK, weights

LABELS = np.arange(60) % 3
IMAGES = stripes(LABELS)
INPUTS = torch.from_numpy(IMAGES)[:, None] / 255
PAIR, TEST = (IMAGES, LABELS), (stripes(LABELS, seed=1), LABELS)
SMALL = {"frontend": {"channels": [4], "kernel_size": [3], "stride": [1]}, "decoder": "none"}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, own_registry):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(writing, "write_run_report", lambda *arguments, **named: None)


def train(data=PAIR, **arguments):
    return cz.train(data, **{"epochs": 2, "batch_size": 10} | arguments)


def read_history(run):
    with (run.folder / "history.csv").open() as file:
        return [{key: float(text) for key, text in row.items()} for row in csv.DictReader(file)]


def build_capsules(routing="dynamic"):
    primary = cz.PrimaryCapsules(1, 2, 4, (8, 9), 1)
    return nn.Sequential(primary, cz.DenseCapsules(4, 4, 3, 4, routing))


def build_model(**parts):
    sizes = {"input_shape": (1, 8, 10), "num_classes": 3}
    return cz.create_model("efficient-capsnet", **sizes | SMALL | parts)


class Pictures(torch.utils.data.Dataset):
    classes = ("top", "second", "third")

    def __init__(self, convert=Image.fromarray):
        self.convert = convert

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return self.convert(IMAGES[index]), int(LABELS[index])


class Stream(IterableDataset):
    def __iter__(self):
        return ({"image": x, "label": y} for x, y in zip(IMAGES, LABELS, strict=True))


def test_every_form_of_data_trains_as_the_file_does(no_report):
    np.savez("images.npz", images=IMAGES, labels=LABELS)
    expected = weights(train("images.npz", **TINY_CNN).folder)
    forms = [
        {"data": PAIR},
        {"data": IMAGES[..., None], "labels": np.eye(3)[LABELS]},
        {"data": {"x": IMAGES, "y": LABELS}},
        {"data": TensorDataset(INPUTS, torch.from_numpy(LABELS))},
        {"data": Stream()},
        {"data": Pictures()},
    ]
    for form in forms:
        run = train(**form, **TINY_CNN)
        torch.testing.assert_close(weights(run.folder), expected)
    assert cz.load(run).class_names[1] == "second"


def test_a_run_on_arrays_is_tested_again_when_they_are_passed_again():
    run = train(test=TEST, **TINY_CNN)
    assert "failed" not in run.metrics
    assert run.metrics["samples"] == {"train": 60, "validation": 0, "test": 60}
    assert cz.evaluate(run, TEST)["test"] == run.metrics["test"]
    mixed = (np.concatenate([IMAGES[:7], TEST[0]]), np.concatenate([LABELS[:7], LABELS]))
    assert cz.evaluate(run, mixed)["left_out"]["trained_on"] == 7
    with pytest.raises(cz.InputError, match="passed from Python"):
        cz.evaluate(run)
    with pytest.raises(cz.InputError, match="have no labels"):
        cz.evaluate(run, TEST[0])
    counts = [row["images"] for row in cz.predict(run, TEST[0], out="classes.csv")["classes"]]
    assert counts == np.sum(run.metrics["test"]["confusion"], axis=0).tolist()


def test_folders_that_torchvision_numbers_are_matched_by_name(no_report, tmp_path):
    for index, (image, label) in enumerate(zip(*TEST, strict=True)):
        folder = tmp_path / "test" / Pictures.classes[label]
        if label:  # Without the first class, the others get other numbers.
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{index}.png")
    folders = ImageFolder("test", lambda picture: picture.convert("L"))
    with pytest.raises(cz.InputError, match="number their classes differently"):
        train(Pictures(), test=folders)
    rows = cz.evaluate(train(Pictures(), **TINY_CNN), folders)["test"]["per_class"]
    assert {row["name"]: row["samples"] for row in rows if row["samples"]} == {
        "second": 20,
        "third": 20,
    }


def test_a_random_transform_is_drawn_again_and_standardised_values_are_kept(no_report):
    def distort(image):
        return (torch.from_numpy(image)[None] / 255 - 0.4) / 0.2 + 0.01 * torch.randn(())

    seen, model = [], nn.Sequential(nn.Flatten(), nn.Linear(80, 3))
    model.register_forward_pre_hook(
        lambda m, x: seen.extend(x[0]) if m is model and m.training else None
    )
    run = train(Pictures(distort), model=model, split="all")
    seen = torch.stack(seen)
    assert len(seen.unique(dim=0)) == len(seen) == 120
    torch.testing.assert_close(
        seen.mean(dim=0), (INPUTS.mean(dim=0) - 0.4) / 0.2, atol=0.01, rtol=0
    )
    with pytest.raises(cz.InputError, match="learned from were standardised"):
        cz.evaluate(run, TEST)


def test_standardised_images_are_not_scaled_twice_or_clipped(no_report):
    data = ((INPUTS - 0.4) / 0.2, LABELS)
    timm = {"name": "timm", "backbone": "test_resnet", "stage": 0}
    config = cz.load(train(data, model="efficient-capsnet", frontend=timm, decoder="none")).config
    assert not config["frontend"]["normalise"] and not any(config["augment"].values())
    with pytest.raises(cz.InputError, match="augment.* need images in"):
        train(data, **TINY_CNN, options={"augment.shift": 1})


def test_copies_of_training_images_in_the_test_set_are_not_scored(no_report):
    mixed = (np.concatenate([IMAGES[:7], TEST[0]]), np.concatenate([LABELS[:7], LABELS]))
    run = train(test=mixed, **TINY_CNN)
    assert run.metrics["test"]["samples"] == run.metrics["samples"]["test"] == 60
    assert run.metrics["test"] == cz.evaluate(run, TEST)["test"]
    many = np.arange(120) % 3
    one_copy = (np.concatenate([IMAGES[:1], stripes(many, seed=1)]), np.append(LABELS[0], many))
    assert train(test=one_copy, **TINY_CNN).metrics["test"]["samples"] == 121


def test_copies_on_both_sides_of_a_random_split_are_not_scored(no_report):
    run = train((np.concatenate([IMAGES, IMAGES]), np.tile(LABELS, 2)), **TINY_CNN)
    with np.load(run.folder / "split.npz") as split:
        unseen = split["test"].reshape(2, -1).all(axis=0)
        assert run.metrics["test"]["samples"] == 2 * unseen.sum() < split["test"].sum()


def test_a_module_in_place_of_a_run_is_refused():
    with pytest.raises(cz.InputError, match="Write it with capsule_zoo.save"):
        cz.evaluate(build_capsules(), TEST)


def test_a_cube_and_its_label_map_are_a_scene(scene_file, scene_run, no_report):
    scene = cz.scenes.open_scene(scene_file)
    run = cz.train((scene.read(), np.array(scene.labels)), options=QUICK | {"train.epochs": 1})
    assert run.metrics["samples"] == cz.evaluate(scene_run)["samples"]
    assert (run.folder / "map.png").exists()


class Shrinking(cz.Routing):
    def __init__(self, shape, squash, *, weight: float = 1.0, figure: str = "size"):
        super().__init__(shape, squash)
        self.weight, self.figure = weight, figure

    def forward(self, votes, inputs, compete):
        size, pose = votes.square().mean(dim=(1, 2, 3)), self.squash(votes.sum(dim=1))
        return cz.Routed.from_pose(pose, loss=self.weight * size, figures={self.figure: size})


def test_a_routings_term_is_trained_on_and_logged(no_report):
    last = {}
    for weight in (0, 100):
        routing = {"name": Shrinking, "weight": weight}
        run = train(model="efficient-capsnet", routing=routing, **SMALL, learning_rate=0.03)
        last[weight] = read_history(run)[-1]
    assert last[100]["routing_loss"] == pytest.approx(100 * last[100]["size"])
    assert last[100]["size"] < last[0]["size"] / 2


def test_a_model_is_trained_in_place_and_opens_by_its_name(no_report):
    model = build_model(routing="k-means")
    before = model.eval()(INPUTS).scores
    run = train((IMAGES, LABELS + 5), model=model)
    assert not torch.allclose(model(INPUTS).scores, before)
    for path in (run, cz.save(model, "again"), cz.save(cz.load(run), "a.safetensors")):
        loaded = cz.load(path)
        assert (loaded.class_ids, loaded.config["routing"]["name"]) == ((5, 6, 7), "k-means")
        torch.testing.assert_close(loaded(INPUTS).scores, model(INPUTS).scores)
        assert cz.evaluate(path, (IMAGES, LABELS + 5))["test"] == run.metrics["test"]
    with pytest.raises(cz.InputError, match="force"):
        cz.save(model, "a.safetensors")


def test_any_module_trains_and_opens_into_another_like_it(no_report):
    model = build_capsules()
    run = train(model=model, loss="margin", learning_rate=0.03, epochs=5)
    assert run.metrics["test"]["overall_accuracy"] == 1
    expected = pickle.loads(pickle.dumps(model))(INPUTS).activation
    torch.testing.assert_close(cz.load(run)(INPUTS).scores, expected)
    for path in (run, cz.save(model, "again")):
        registry._unlisted.clear()
        with pytest.raises(cz.InputError, match="model=module"):
            cz.load(path)
        twin = build_capsules()
        assert cz.load(path, model=twin).config["loss"]["name"] == "margin"
        torch.testing.assert_close(twin(INPUTS).activation, expected)


def test_a_model_that_was_changed_is_not_saved_as_its_name():
    model = build_model(routing="dynamic").eval()
    model.layers[0].routing.iterations = 1
    cz.save(model, "changed", class_names=["a", "b", "c"])
    loaded = cz.load("changed")
    assert (loaded.network.layers[0].routing.iterations, loaded.class_names[2]) == (1, "c")
    plain = nn.Sequential(nn.Flatten(), nn.LazyLinear(3))
    loaded = cz.load(cz.save(plain, "plain", input_shape=(1, 8, 10)))
    torch.testing.assert_close(loaded(INPUTS).logits, plain(INPUTS))


def test_an_optimizer_keeps_its_rates_and_a_callback_logs_and_stops(no_report):
    model = build_capsules()
    frozen = model[0].conv.weight.clone()
    optimizer = torch.optim.SGD(model[1].parameters(), lr=0.4)
    halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def log_and_stop(row, network):
        row["longest"] = network(INPUTS).scores.max().detach()
        if row["epoch"] == 3:
            raise StopIteration

    callbacks = [lambda row, network: halving.step(), log_and_stop]
    history = read_history(train(model=model, optimizer=optimizer, callbacks=callbacks, epochs=9))
    assert [row["learning_rate"] for row in history] == [0.4, 0.2, 0.1]
    assert history[-1]["longest"] == pytest.approx(model(INPUTS).activation.max().item())
    assert torch.equal(model[0].conv.weight, frozen)


def test_an_optimizer_that_is_made_here_follows_the_rate_factors(no_report):
    model, made = build_model(), []
    model.rate_factors = {"layers.0.weight": 4.0}

    def make(parameters):
        made.append(torch.optim.SGD(parameters, lr=0.25))
        return made[-1]

    train(model=model, optimizer=make)
    rates = {p: group["lr"] for group in made[0].param_groups for p in group["params"]}
    assert (rates[model.layers[0].weight], rates[model.primary.conv.weight]) == (1, 0.25)


def test_a_run_of_objects_resumes_to_the_same_weights(no_report):
    def begin(fail_at, **where):
        def fail(row, network):
            if row["epoch"] == fail_at:
                raise KeyboardInterrupt

        torch.manual_seed(0)
        model = build_capsules(Shrinking)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        objects = {"model": model, "optimizer": optimizer, "callbacks": [fail]}
        return train(**objects, **where, epochs=3, schedule="one-cycle")

    whole = begin(None, out="whole")
    with pytest.raises(KeyboardInterrupt):
        begin(2, out="broken")
    with pytest.raises(cz.InputError, match="was given data, model, optimizer, callbacks"):
        cz.train(resume="broken")
    resumed = begin(None, resume="broken")
    torch.testing.assert_close(weights(resumed.folder), weights(whole.folder), rtol=0, atol=0)
    assert read_history(resumed)[-1]["size"] == read_history(whole)[-1]["size"]


class Forgetful(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs).activation


@pytest.mark.parametrize(
    ("make_arguments", "message"),
    [
        (lambda: {"data": IMAGES}, "a pair .* but this is a ndarray"),
        (lambda: {"data": DataLoader(Pictures())}, "pass its .dataset"),
        (lambda: {"data": TensorDataset(INPUTS)}, "no pair of an image and its label"),
        (lambda: {"data": [(IMAGES[0], 0), (IMAGES[1].T, 1)]}, "samples of one size"),
        (lambda: {"data": (IMAGES, LABELS[1:])}, "one label per image"),
        (lambda: {"data": "digits", "test": TEST}, "test= goes with data from Python"),
        (lambda: {"data": (INPUTS * 5 - 2, LABELS), "test": TEST}, "training images have a scale"),
        (lambda: {"data": (IMAGES * 0.999, LABELS), "test": (1.0 * IMAGES, LABELS)}, "a scale of"),
        (lambda: {"test": (INPUTS * 5 - 2, LABELS)}, "test images have a scale"),
        (lambda: {"validation": TEST}, "a share of the training data"),
        (lambda: {"loss": nn.CrossEntropyLoss()}, "a class such as .* new-plugin"),
        (lambda: {"model": build_capsules(), "init": "a"}, r"load\(run, model=module\)"),
        (lambda: {"model": build_capsules().requires_grad_(False)}, "Unfreeze"),
        (lambda: {"devices": 2}, "this process alone"),
        (lambda: {"callbacks": print}, "a list of functions"),
        (lambda: {"model": build_model(), "routing": "em"}, "'routing' would change nothing"),
        (lambda: {"model": build_model(num_classes=4)}, "4 scores, and there are 3 classes"),
        (lambda: {"model": build_model(input_shape=(1, 9, 9))}, "takes inputs shaped"),
        (lambda: {"model": nn.Linear(3, 3)}, "fails on float32 samples"),
        (lambda: {"model": Forgetful(*build_capsules(Shrinking))}, "leaves out of its output"),
        (lambda: {"model": build_capsules({"name": Shrinking, "figure": "loss"})}, "Rename"),
        (lambda: {"optimizer": torch.optim.SGD, "learning_rate": 1}, "would change nothing"),
        (lambda: {"optimizer": torch.optim.LBFGS, **TINY_CNN}, "without a closure"),
        (lambda: {"optimizer": torch.optim.SGD(build_model().parameters()), **TINY_CNN}, "none of"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(make_arguments, message, tmp_path):
    with pytest.raises(cz.InputError, match=message):
        train(**make_arguments(), out="run")
    assert not (tmp_path / "run").exists()
