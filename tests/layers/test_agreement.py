"""A routing's route is held to its forward before training."""

import pytest
import torch
from torch.nn import functional as F

import capsule_zoo as cz
from capsule_zoo.layers.agreement import require_agreement
from capsule_zoo_plugins.routing.dynamic import DynamicRouting


def dense(routing, **options):
    return cz.DenseCapsules(12, 4, 3, 5, routing=routing, **options), 0.05 * torch.randn(2, 12, 4)


class ForgetsIterations(DynamicRouting):
    def route(self, sweep, inputs):
        asked, self.iterations = self.iterations, 3
        routed = super().route(sweep, inputs)
        self.iterations = asked
        return routed


class ForgetsDetach(DynamicRouting):
    def route(self, sweep, inputs):
        self.detach = False
        return super().route(sweep, inputs)


class RoutesToNaN(DynamicRouting):
    def route(self, sweep, inputs):
        return cz.Routed.from_pose(super().route(sweep, inputs).pose * torch.nan)


class Noisy(DynamicRouting):
    def forward(self, votes, inputs, compete):
        return super().forward(F.dropout(votes, 0.2, self.training), inputs, compete)

    def route(self, sweep, inputs):
        routed = super().route(sweep, inputs)
        routed.pose = F.dropout(routed.pose, 0.2, self.training)
        return routed


class OnlyForward(DynamicRouting):
    def forward(self, votes, inputs, compete):
        return super().forward(2 * votes, inputs, compete)


@pytest.mark.parametrize("routing", [*cz.list_components("routing"), Noisy, OnlyForward])
def test_a_sound_routing_passes_and_leaves_no_trace(routing):
    layer, poses = dense(routing)
    conv = cz.ConvCapsules(2, 4, 3, 4, padding=1, routing=routing, matrix=True).bfloat16()
    grid = torch.randn(2, 2, 3, 3, 4).bfloat16()
    weight, state = layer.weight.clone(), torch.get_rng_state()
    require_agreement(layer, poses)
    require_agreement(conv, grid)
    assert torch.equal(layer.weight, weight) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("squash", cz.list_components("squash"))
@pytest.mark.parametrize("routing", ["dynamic", "max-min", "sigmoid"])
def test_no_squash_raises_a_false_alarm(routing, squash):
    assert require_agreement(*dense(routing, squash=squash)) is None


@pytest.mark.parametrize(
    ("routing", "options", "cause"),
    [(ForgetsIterations, {"iterations": 4}, "differ"), (ForgetsDetach, {"detach": True}, "gradi")],
)
def test_an_option_that_route_ignores_is_refused(own_registry, routing, options, cause):
    cz.register("routing", "forgetful", routing)
    require_agreement(*dense("forgetful"))
    with pytest.raises(cz.InputError, match=f"'forgetful'.*route.*forward.*{cause}"):
        require_agreement(*dense({"name": "forgetful", **options}))


def test_a_route_that_gives_nan_is_refused():
    with pytest.raises(cz.InputError, match="the pose differs"):
        require_agreement(*dense(RoutesToNaN))


def test_training_is_refused_before_it_writes_anything(own_registry, tmp_path):
    routing = {"name": ForgetsIterations, "iterations": 4}
    with pytest.raises(cz.InputError, match="route and a forward that disagree"):
        cz.train("digits", model="efficient-capsnet", routing=routing, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
