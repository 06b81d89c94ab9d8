"""What public implementations get wrong, asserted of every built-in without the checker's help."""

import copy

import pytest
import torch
from safetensors.torch import load, save

import capsule_zoo as cz
from capsule_zoo.registry.components import resolve
from capsule_zoo.training.batches import Batch
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.step import Stepper
from capsule_zoo.training.world import World
from support.components import built_in, randomised, routed

ROUTINGS, SQUASHES = built_in("routing"), built_in("squash")
# The priors of self-attention start at zero, so its couplings sum to 1 until it is trained.
UNNORMALISED = ("sigmoid", "max-min")

every_routing = pytest.mark.parametrize("routing", ROUTINGS)
every_squash = pytest.mark.parametrize("squash", SQUASHES)


def trained_layer(routing):
    return randomised(cz.DenseCapsules(7, 3, 4, 5, routing)).eval()


def children(batch):
    return 0.4 * torch.randn(batch, 7, 3)


def both(capsules):
    return capsules.pose, capsules.activation


def small_capsnet(decoder, **options):
    frontend = {"name": "conv", "channels": [2]}
    return cz.create_model(
        "original-capsnet", frontend=frontend, primary_types=1, decoder=decoder, **options
    )


@pytest.mark.parametrize("routing", [name for name in ROUTINGS if name not in UNNORMALISED])
def test_each_child_shares_itself_among_the_parents(routing):
    layer = cz.DenseCapsules(7, 3, 4, 5, routing)
    torch.nn.init.normal_(layer.weight)
    torch.testing.assert_close(routed(layer, children(2)).couplings.sum(dim=2), torch.ones(2, 7))


@every_squash
def test_a_squash_treats_each_capsule_alone(squash):
    module, poses = resolve("squash", squash).build(3), children(2)
    before = module(poses.clone())
    poses[1, 4] = torch.tensor([3.0, 4.0, 0.0])
    assert (module(poses) != before).any(dim=-1).nonzero().tolist() == [[1, 4]]


@every_squash
def test_one_position_gives_one_primary_capsule_per_type(squash):
    layer = cz.PrimaryCapsules(2, types=3, dim=4, kernel_size=1, stride=1, squash=squash)
    torch.nn.init.zeros_(layer.conv.bias)
    features = torch.zeros(1, 2, 5, 7)
    features[0, :, 1, 4] = 1
    present = layer(features).pose.any(dim=-1).view(3, 5, 7)
    assert present.nonzero().tolist() == [[0, 1, 4], [1, 1, 4], [2, 1, 4]]


@pytest.mark.parametrize("backend", ["reference", "auto"])
@every_routing
def test_zeros_give_finite_results_and_gradients(routing, backend):
    has_squash = resolve("routing", routing).cls.default_squash
    for squash in SQUASHES if has_squash else [None]:
        layer = cz.DenseCapsules(7, 3, 4, 5, routing, squash, backend)
        zeros = [torch.zeros(size, requires_grad=True) for size in ((2, 7, 3), (2, 7))]
        results = both(layer(cz.Capsules(*zeros)))
        leaves, total = [*zeros, *layer.parameters()], sum(result.sum() for result in results)
        gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
        assert all(value.isfinite().all() for value in (*results, *gradients)), squash


@pytest.mark.parametrize("decoder", built_in("decoder"))
def test_labels_change_nothing_in_evaluation(decoder):
    model, images = small_capsnet(decoder).eval(), torch.rand(2, 1, 28, 28)
    unlabelled = model(images)
    for shift in (0, 1):
        labelled = model(images, (unlabelled.scores.argmax(dim=1) + shift) % 10)
        torch.testing.assert_close(vars(labelled), vars(unlabelled), rtol=0, atol=0)


@every_routing
def test_a_sample_gives_the_same_in_any_batch(routing):
    layer, poses = trained_layer(routing), children(7)
    together = both(layer(poses))
    for size in (1, 3):
        torch.testing.assert_close(both(layer(poses[:size])), [t[:size] for t in together])


@every_routing
def test_evaluation_keeps_nothing(routing):
    layer, poses = trained_layer(routing), children(3)
    state, first = copy.deepcopy(layer.state_dict()), both(layer(poses))
    torch.testing.assert_close(both(layer(poses)), first, rtol=0, atol=0)
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float64), ("cpu", torch.bfloat16), ("meta", torch.float32)]
)
@every_routing
def test_results_follow_the_device_and_dtype(routing, device, dtype):
    results = both(trained_layer(routing).to(device, dtype)(children(3).to(device, dtype)))
    assert {(result.device.type, result.dtype) for result in results} == {(device, dtype)}


@pytest.mark.parametrize("side", [36, 40])
@pytest.mark.parametrize("name", built_in("model"))
def test_models_take_their_sizes_from_the_input(name, side):
    shape = (resolve("model", name).cls.default_input_shape[0], side, side)
    with torch.device("meta"):
        model = cz.create_model(name, input_shape=shape, num_classes=3).eval()
        assert model(torch.empty(2, *shape)).scores.shape == (2, 3)


PADDED = {"baseline-cnn", "deep-capsnet"}


@pytest.mark.parametrize("name", sorted(set(built_in("model")) - PADDED))
def test_too_small_an_input_is_refused_with_a_size_that_fits(name):
    with pytest.raises(cz.InputError, match=r"too small.*Use at least \d+x\d+"):
        cz.create_model(name, input_shape=(30, 2, 2))


@pytest.mark.parametrize("loss", built_in("loss"))
def test_an_error_of_one_at_every_pixel_adds_0_392(loss):
    model, images = (
        small_capsnet({"name": "mlp", "hidden": []}, loss=loss),
        torch.rand(3, 1, 28, 28),
    )
    labels = torch.arange(3)
    with torch.no_grad():
        output = model(images, labels)
        alone = model.loss(output, labels, 0.0)
    step = Stepper(model, TrainSettings(), World(torch.device("cpu")))
    summed, _, count = step(Batch(images, labels, output.reconstruction + 1), 0.0)
    assert float(summed / count - alone) == pytest.approx(0.392, abs=1e-5)


@every_routing
def test_all_that_is_learned_survives_saving(routing):
    layer, poses = trained_layer(routing).train(), children(3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, fused=True)
    sum(result.sin().sum() for result in both(layer(poses))).backward()
    optimizer.step()
    restored = cz.DenseCapsules(7, 3, 4, 5, routing)
    restored.load_state_dict(load(save(layer.state_dict())))
    expected = both(layer.eval()(poses))
    torch.testing.assert_close(both(restored.eval()(poses)), expected, rtol=0, atol=0)
