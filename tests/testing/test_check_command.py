import json

import pytest

import capsule_zoo as cz
from support.faulty_plugins import SoftmaxOverChildren


@pytest.fixture
def wrong_axis(monkeypatch):
    monkeypatch.setattr(cz.registry, "_registered", {})
    cz.register("routing", "wrong-axis", SoftmaxOverChildren)


def test_a_sound_component_exits_0(cli):
    result = cli("check", "Routing", "max_min", "--set", "routing.iterations=2")
    assert result.exit_code == 0
    assert "passed  fast-path" in result.stdout
    assert "failed" not in result.stdout


def test_a_faulty_component_exits_1_and_says_why(cli, wrong_axis):
    result = cli("check", "routing", "wrong-axis")
    assert result.exit_code == 1
    assert "failed  couplings: Its couplings sum to 1 over the children" in result.stdout
    assert cli("check", "routing", "wrong-axis", "--skip", "couplings").exit_code == 0


def test_json(cli, wrong_axis):
    document = json.loads(cli("check", "routing", "wrong-axis", "--json").stdout)
    assert document["passed"] is False
    assert [c["name"] for c in document["checks"] if c["status"] == "failed"] == ["couplings"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rooting dynamic", "Did you mean 'routing'?"),
        ("routing dynamo", "Did you mean 'dynamic'?"),
        ("routing dynamic --set iteration=2", "Did you mean 'iterations'?"),
        ("routing dynamic --set iterations=0", "must be at least 1"),
        ("routing dynamic --set name=em", "--set cannot change"),
        ("frontend conv --set channels=0", "positive"),
        ("routing dynamic --skip coupling", "Did you mean 'couplings'?"),
        ("routing dynamic --data somewhere", "Only a reader or a dataset"),
        ("reader envi --data absent.hdr", "absent.hdr: no such file"),
        ("dataset mnist", "--data-dir"),
    ],
)
def test_bad_usage_exits_2(cli, words, message):
    result = cli("check", *words.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
