import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from capsule_zoo.evaluation.scoreboard import judge_variants, paired_difference, spread


@given(seeds=st.integers(2, 12), key=st.integers(0, 99))
def test_the_interval_is_that_of_a_paired_t_test(seeds, key):
    values, reference = np.random.default_rng(key).random((2, seeds)).tolist()
    found = paired_difference(values, reference)
    expected = stats.ttest_rel(values, reference).confidence_interval(0.95)
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected))
    assert spread(values)["sd"] == pytest.approx(np.std(values, ddof=1))


def test_only_seeds_that_both_have_are_paired():
    found = paired_difference([0.9, None, 0.5], [None, 0.1, 0.25])
    assert found == {"mean": 0.25, "low": None, "high": None, "pairs": 1}
    assert paired_difference([0.9, None], [None, 0.1]) is None
    assert spread([None, 0.5]) == {"mean": 0.5, "sd": None, "values": [None, 0.5]}


def test_the_verdict_claims_only_what_the_intervals_show():
    intervals = {"up": (0.01, 0.2), "down": (-0.2, -0.01), "same": (0, 0), "wide": (-0.01, 0.5)}
    rows = [{"name": "base", "difference": None, "figures": {"position_only": {"mean": 0.977}}}]
    for name, (low, high) in (intervals | {"once": (None, None)}).items():
        rows.append({"name": name, "difference": {"low": low, "high": high}, "figures": {}})
    sentences = judge_variants(rows, same_splits=False).split(". ")
    assert [(s.split()[0], s.partition(": ")[2]) for s in sentences[:4]] == [
        ("Better", "up"),
        ("Worse", "down"),
        ("Not", "same; wide"),
        ("Too", "once"),
    ]
    assert "only the seeds are shared" in sentences[4]
    assert "97.7%" in sentences[5]


@pytest.mark.parametrize(("forest", "is_beaten"), [(0.9, True), (0.75, False)])
def test_a_baseline_is_held_against_the_best_variant(forest, is_beaten):
    def row(name, accuracy):
        figures = {"overall_accuracy": {"mean": accuracy}, "random_forest": {"mean": forest}}
        return {"name": name, "difference": None, "figures": figures}

    verdict = judge_variants([row("weak", 0.6), row("strong", 0.8)], same_splits=True)
    assert ("does better" in verdict) == is_beaten
    assert verdict.endswith("against 80.0% for the best variant, strong.") == is_beaten
