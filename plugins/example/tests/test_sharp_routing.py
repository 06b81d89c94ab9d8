import torch
from sharp_routing import SharpRouting

import capsule_zoo as cz
from capsule_zoo.testing import check_component


def test_it_passes_every_check():
    assert {result.status for result in check_component("routing", SharpRouting)} == {"passed"}


def test_a_lower_temperature_sharpens_the_couplings():
    def strongest(temperature):
        torch.manual_seed(0)
        layer = cz.DenseCapsules(9, 4, 3, 5, {"name": SharpRouting, "temperature": temperature})
        with layer.recording() as record:
            layer(0.1 * torch.randn(2, 9, 4))
        return record.routed.couplings.amax(dim=-1)

    assert (strongest(0.05) > strongest(0.5)).all()
