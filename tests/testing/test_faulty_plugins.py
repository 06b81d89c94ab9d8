"""Each mistake is caught by the check that is meant for it, and named in plain words."""

import pytest
import torch

import capsule_zoo as cz
from capsule_zoo.testing import ConformanceError, check_component
from capsule_zoo.testing.conformance import find_suite
from support import faulty_plugins as faulty

MISTAKES = [
    (faulty.SoftmaxOverChildren, "couplings", "softmax is on the wrong axis"),
    (faulty.LogitsAveragedOverBatch, "batch-independence", "depends on the rest of its batch"),
    (faulty.LogitsKept, "no-state", "another result the second time"),
    (faulty.CountsItsCalls, "no-state", "changes its state dict"),
    (faulty.FixedBatch, "shapes", "fails on a batch of 3"),
    (faulty.SqueezeWithoutAxis, "shapes", "squeeze() without an axis"),
    (faulty.HardCodedCpu, "device", "does not follow its input to another device"),
    (faulty.HardCodedDtype, "dtype", "does not follow its input to float64"),
    (faulty.HardCodedChildren, "shapes", "1152"),
    (faulty.BareNormInRouting, "finite-at-zero", "infinite slope at 0"),
    (faulty.UnregisteredBeta, "save-and-load", "neither trained nor saved"),
    (faulty.ScaledParameter, "save-and-load", "assign learned values as nn.Parameter"),
    (faulty.UnsavedRandomTheta, "save-and-load", "same state dict gives another result"),
    (faulty.DetachedVotes, "finite-gradients", "No gradient reaches its input"),
    (faulty.ReturnsATuple, "shapes", "must return capsule_zoo.Routed, but gave tuple"),
    (faulty.UnboundedActivation, "activations", "must lie in [0, 1]"),
    (faulty.WrongFastPath, "fast-path", "disagree on torch: the pose differs"),
    (faulty.WrongFastGradient, "fast-path", "disagree on torch: the gradient"),
    (faulty.NeverCompetes, "convolutional", "never calls compete"),
    (faulty.DividesByActivation, "convolutional", "padding gives children of zeros"),
    (faulty.WeightNotInPlace, "declarations", "in place"),
    (faulty.SquashOnWrongAxis, "each-capsule-alone", "Changing one capsule changes others"),
    (faulty.BareNormInSquash, "finite-at-zero", "NaN"),
    (faulty.SquashInPlace, "no-state", "overwrites its input"),
    (faulty.UndeclaredUnbounded, "bounded", "declare bounded = False"),
    (faulty.ReshapeMixesPositions, "primary-capsules", "capsules mix positions"),
    (faulty.LabelLeak, "no-label-leak", "depends on the labels"),
    (faulty.HardCodedGrid, "input-sizes", "Take every size from input_shape"),
    (faulty.LogitsAsScores, "scores", "must lie in [0, 1]"),
    (faulty.WrongScan, "scan", "does not give what forward gives"),
    (faulty.PaddedButSlidable, "slidable", "no spatial padding"),
    (faulty.FlatFeatures, "shapes", "must return (batch, channels, height, width)"),
    (faulty.DropoutInEvaluation, "no-state", "only if self.training"),
    (faulty.HardCoded784, "output-sizes", "Take every size from output_shape"),
    (faulty.SummedOverBatch, "batch-mean", "mean over the batch, not the sum"),
    (faulty.RewardsMistakes, "prefers-the-target", "Training minimises the loss"),
    (faulty.OverwritesScores, "no-state", "overwrites the scores"),
    (faulty.ReturnsClasses, "shapes", "must return (rows, cols, classes)"),
    (faulty.SpreadsNoData, "no-data", "where the cube holds NaN"),
    (faulty.NeedsPinnedPixels, "no-training-pixels", "no pixel pinned"),
    (faulty.UnscaledImages, "values", "must lie in [0, 1]"),
    (faulty.UnseededImages, "repeatable", "fixed seed"),
    (faulty.TestsOnTrainingImages, "separate-test-set", "5 of the 5 images"),
    (faulty.LabelsFromOne, "labels", "from 0 to 1"),
    (faulty.BandsFirst, "labels", "must be (rows, cols, bands)"),
    (faulty.ClaimsEveryFile, "foreign-files", "must say no"),
    (faulty.PadsACutFile, "truncated-file", "other values for 'cube' and says nothing"),
    (faulty.IgnoresTheWindow, "windows", "is not that part of the whole array"),
    (faulty.LeavesFiveParents, "layer-sizes", "fails in a layer of 2x8 -> 16x16"),
    (faulty.HardCodedWidth, "input-sizes", "Take every size from input_shape"),
    (faulty.ReversesClasses, "keeps-a-good-map", "it leaves 33% right"),
    (faulty.LoadsAnArray, "loads", "but gave ndarray"),
    (faulty.ListsAbsentFiles, "fetch", "absent.npz, which does not exist"),
    (faulty.PriorityAsText, "builds", "priority must be an integer"),
    (faulty.EmptiesItsFile, "reads", "Reading changes sample.tiny"),
]
LIMITATIONS = [
    (faulty.GoesThroughNumPy, "half-precision", "--precision bf16"),
    (faulty.NeedsLogits, "without-logits", "It needs output.logits"),
    (faulty.HiddenCouplings, "couplings", "returns no couplings"),
    (faulty.FadesInAStack, "stack", "a deep stack will hardly learn"),
    (faulty.OverflowsInFloat16, "float16-range", "--precision fp16"),
    (faulty.OneObjectOnly, "several-objects", "(batch, objects)"),
]


def class_name(value):
    return value.__name__ if isinstance(value, type) else ""


@pytest.fixture
def check(tmp_path):
    def run(cls, **arguments):
        if issubclass(cls, cz.Reader):
            arguments["data"] = tmp_path / "sample.tiny"
            arguments["data"].write_bytes(faulty.SAMPLE)
            (tmp_path / "sample.unrelated").write_bytes(bytes(1000))
        return check_component(faulty.kind_of(cls), cls, **arguments)

    return run


def with_status(status, results):
    return {result.name: result.detail for result in results if result.status == status}


@pytest.mark.parametrize("name", [name for name in vars(faulty) if name.startswith("Sound")])
def test_the_components_that_the_mistakes_are_made_in_pass(check, name):
    assert with_status("warning", check(getattr(faulty, name))) == {}


@pytest.mark.parametrize(("cls", "name", "words"), MISTAKES, ids=class_name)
def test_a_mistake_is_caught_and_named(check, cls, name, words):
    with pytest.raises(ConformanceError) as caught:
        check(cls)
    assert words in with_status("failed", caught.value.results)[name]
    assert words in str(caught.value)


@pytest.mark.parametrize(("cls", "name", "words"), LIMITATIONS, ids=class_name)
def test_a_limitation_is_a_warning(check, cls, name, words):
    assert words in with_status("warning", check(cls))[name]


@pytest.mark.parametrize("kind", cz.registry.KINDS)
def test_every_check_has_a_mistake_that_it_catches(kind):
    for name, method in find_suite(kind)(None, None, None).list_checks().items():
        is_shared = method.__qualname__.startswith("ModuleChecks")
        kinds = {faulty.kind_of(cls) for cls, check, _ in MISTAKES + LIMITATIONS if check == name}
        assert kinds if is_shared else kind in kinds, name


def test_a_call_to_cuda_is_caught_with_its_line(check):
    with pytest.raises(ConformanceError, match=r"faulty_plugins.py:\d+.*Do not call .cuda\(\)"):
        check(faulty.HardCodedCuda)


def test_nothing_else_is_tried_once_the_first_check_fails(check):
    with pytest.raises(ConformanceError) as caught:
        check(faulty.ReturnsATuple)
    assert {result.status for result in caught.value.results[1:]} == {"skipped"}


def test_a_rule_can_be_broken_on_purpose(check):
    assert "couplings" in with_status(
        "skipped", check(faulty.SoftmaxOverChildren, skip=["couplings"])
    )


def test_overriding_forward_alone_is_warned_of(check):
    class Changed(cz.registry.load_component("routing", "dynamic")):
        def forward(self, votes, inputs, compete):
            return super().forward(2 * votes, inputs, compete)

    assert "overrides forward but not route" in with_status("warning", check(Changed))["fast-path"]


def test_checking_leaves_the_random_state_alone(check):
    before = torch.get_rng_state()
    with torch.no_grad():
        check(faulty.SoundRouting)
    assert torch.equal(torch.get_rng_state(), before)
