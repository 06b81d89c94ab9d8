import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import capsule_zoo.maps.refiner
from capsule_zoo.scenes import Scene
from capsule_zoo_plugins.refiner.majority import MajorityRefiner
from support.refining import Case


@given(
    rows=st.integers(1, 14),
    cols=st.integers(1, 14),
    size=st.sampled_from([3, 5, 9, 101]),
    seed=st.integers(0, 99),
)
def test_it_counts_votes_across_tiles(monkeypatch, rows, cols, size, seed):
    monkeypatch.setattr(capsule_zoo.maps.refiner, "_TILE_SIDE", 4)
    rng = np.random.default_rng(seed)
    scores, valid = rng.random((rows, cols, 4), np.float32), rng.random((rows, cols)) < 0.8
    pinned = np.where(rng.random((rows, cols)) < 0.2, rng.integers(4, size=(rows, cols)), -1)
    case = Case(scores, Scene(np.zeros((rows, cols, 1))), pinned, valid)
    refined = case.refined(MajorityRefiner(size=size))

    assert not refined[~valid].any()
    ballots = np.where(pinned >= 0, pinned, scores.argmax(axis=-1))
    for here in map(tuple, np.argwhere(valid)):
        if pinned[here] >= 0:
            np.testing.assert_array_equal(refined[here], np.eye(4)[pinned[here]])
            continue
        square = tuple(slice(max(0, at - size // 2), at + size // 2 + 1) for at in here)
        votes = np.bincount(ballots[square][valid[square]], minlength=4)
        expected = (votes + scores[here] / 2) / (votes.sum() + 0.5)
        np.testing.assert_allclose(refined[here], expected, atol=1e-6)
        assert refined[here].argmax() == max(range(4), key=lambda k: (votes[k], scores[here][k]))
