import enum
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import capsule_zoo as cz
from capsule_zoo import registry
from capsule_zoo.workflows.build import build

PLUGIN = '''
import capsule_zoo as cz

class Mine(cz.Routing):
    """The mean of the votes."""

    def __init__(self, shape, squash, *, gain: float = 1.0):
        super().__init__(shape, squash)
        self.gain = gain

    def forward(self, votes, inputs, compete):
        pose = self.squash(self.gain * votes.mean(dim=1))
        return cz.Routed(pose, pose.norm(dim=-1))
'''

BUILT_IN = {
    "routing": "dynamic uniform learned sigmoid max-min k-means em variational-bayes self-routing "
    "self-attention inverted-attention heinsen",
    "squash": "standard efficient half tanh unit identity layer-norm",
    "frontend": "conv conv3d timm",
    "decoder": "mlp deconv none",
    "loss": "margin spread cross-entropy",
    "model": "original-capsnet hybrid-capsnet matrix-capsnet efficient-capsnet hybridsn "
    "baseline-cnn",
    "dataset": "digits mnist fashion-mnist multimnist affine-mnist smallnorb indian-pines "
    "pavia-university salinas ksc botswana",
    "reader": "hdf5 matlab envi geotiff numpy",
    "refiner": "random-walker majority",
}


@pytest.fixture
def install(tmp_path, monkeypatch, own_site):
    """Lay a distribution with one routing on the path, as pip would."""
    monkeypatch.syspath_prepend(tmp_path)

    def add(distribution, name, source=PLUGIN):
        module = distribution.replace("-", "_")
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{module}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[capsule_zoo.routing]\n{name} = {module}:Mine\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry._installed.cache_clear()

    return add


@pytest.mark.parametrize("kind", registry.KINDS)
def test_every_promised_component_is_installed_and_described(kind, cli):
    entries = {n: e for n, e in registry.entries(kind).items() if e.provider == "capsule-zoo"}
    assert set(entries) >= set(BUILT_IN[kind].split())
    for name, entry in entries.items():
        assert entry.summary() == entry.load().__doc__.strip().splitlines()[0]
        assert entry.summary()[:30] in cli("info", kind, name).stdout


def test_every_public_name_resolves():
    assert all(getattr(cz, name).__doc__ for name in cz.__all__)


def test_names_match_in_any_case_and_with_underscores():
    assert registry.find("Routing", "MAX_Min").name == "max-min"


def test_unknown_name_lists_the_nearest_and_the_valid():
    with pytest.raises(cz.InputError, match=r"Did you mean 'dynamic'\?.*uniform"):
        cz.DenseCapsules(3, 2, 2, 2, routing="dinamic")


def test_unknown_option_lists_the_nearest():
    with pytest.raises(cz.InputError, match=r"routing.iteration'.*Did you mean 'iterations'"):
        cz.DenseCapsules(3, 2, 2, 2, routing={"name": "dynamic", "iteration": 2})


def test_installed_plugin_is_listed_unimported_and_takes_options(install, cli):
    install("lazy-one", "lazy")
    rows = json.loads(cli("list", "routing", "--json").stdout)["routing"]
    assert {"name": "lazy", "provider": "lazy-one", "summary": "The mean of the votes."} in rows
    assert "lazy_one" not in sys.modules
    assert (
        cz.DenseCapsules(3, 2, 2, 2, routing={"name": "lazy", "gain": "1e-1"}).routing.gain == 0.1
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent_module", "absent_module"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("class Mine: ...", "capsule_zoo.Routing"),
    ],
)
def test_broken_plugin_breaks_only_itself(install, cli, source, cause):
    install(f"broken-{len(source)}", "broken", source)
    assert "broken" in cli("list", "routing").stdout
    assert cz.DenseCapsules(3, 2, 4, 5)(torch.randn(1, 3, 2)).pose.shape == (1, 4, 5)
    result = cli("info", "routing", "broken")
    assert result.exit_code == 2
    assert cause in result.stderr
    assert f"broken-{len(source)}" in result.stderr


def test_equal_names_are_never_chosen_silently(install):
    install("rival", "dynamic")
    assert {"capsule-zoo:dynamic", "rival:dynamic"} <= set(cz.list_components("routing"))
    with pytest.raises(cz.InputError, match="capsule-zoo:dynamic or rival:dynamic"):
        cz.DenseCapsules(3, 2, 2, 2, routing="dynamic")
    assert type(cz.DenseCapsules(3, 2, 2, 2, routing="rival:dynamic").routing).__name__ == "Mine"
    own = cz.create_model("hybrid-capsnet").layers[-1].routing
    assert type(own).__name__ == "DynamicRouting"
    assert type(cz.DenseCapsules(3, 2, 2, 2).routing) is type(own)


def test_saved_model_names_the_distribution_that_it_misses(install, cli, tmp_path):
    install("gone-soon", "gone")
    cli("build", "hybrid-capsnet", "--routing", "gone", "--out", tmp_path / "built")
    assert cz.load(tmp_path / "built").config["providers"]["routing"]["version"] == "1.2"
    (tmp_path / "gone_soon-1.2.dist-info" / "entry_points.txt").unlink()
    registry._installed.cache_clear()
    with pytest.raises(cz.InputError, match="routing 'gone' from the distribution gone-soon 1.2"):
        cz.load(tmp_path / "built")


def test_a_built_in_never_stands_in_for_a_local_class_of_its_name(own_registry, tmp_path):
    class Half(cz.Squash):
        def forward(self, poses):
            return poses.tanh() / self.dim

    build("efficient-capsnet", squash=Half, out=tmp_path / "built")
    assert type(cz.load(tmp_path / "built").network.primary.squash) is Half
    registry._unlisted.clear()
    with pytest.raises(cz.InputError, match="squash 'half', which was defined in the program"):
        cz.load(tmp_path / "built")


def test_every_default_is_an_installed_component():
    from capsule_zoo_plugins import DEFAULTS

    for role in DEFAULTS.keys() - {"studies"}:
        assert registry.default_name(role) in cz.list_components(role.split()[-1])


def test_register_as_call_and_decorator(own_registry):
    @cz.register("squash", "My_Own")
    class First(cz.Squash): ...

    assert registry.load_component("squash", "my-own") is First
    second = cz.register("squash", "my-own", type("Second", (cz.Squash,), {}))
    assert registry.load_component("squash", "my-own") is second
    with pytest.raises(cz.InputError, match="capsule_zoo.Routing"):
        cz.register("routing", "wrong", First)


def test_help_version_and_list_import_no_torch():
    program = (
        "import sys; from typer.testing import CliRunner; from capsule_zoo_cli.main import app\n"
        "calls = [['--help'], ['--version'], ['list'], ['list', '--json'], ['train', '--help']]\n"
        "print([CliRunner().invoke(app, c).exit_code for c in calls], 'torch' in sys.modules)"
    )
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert said.stdout.strip() == "[0, 0, 0, 0, 0] False", said.stderr


class Mode(enum.Enum):
    FAST = "quick"
    SLOW = "careful"


@pytest.mark.parametrize(
    ("given", "changed"),
    [
        ({}, {}),
        (
            {"mode": "careful", "place": "007", "gain": "0.5", "free": np.float64(2)},
            {"mode": Mode.SLOW, "place": Path("007"), "gain": 0.5, "free": 2.0},
        ),
    ],
)
def test_options_of_any_habit_survive_saving(own_registry, cli, tmp_path, given, changed):
    @cz.register("squash", "odd")
    class Odd(cz.Squash):
        def __init__(
            self,
            dim,
            *,
            cap: float = math.inf,
            count: int = None,  # noqa: RUF013
            tag: str | None = "none",
            pair=(1, 2),
            gain=1,
            free=None,
            mode: Mode = Mode.FAST,
            place: Path = Path("here"),
        ):
            self.seen = {k: v for k, v in locals().items() if k in Odd.__init__.__kwdefaults__}
            super().__init__(dim)

        def forward(self, poses):
            return poses.tanh() / self.dim

    build("hybrid-capsnet", squash={"name": "odd", **given}, out=tmp_path / "built")
    assert cz.load(tmp_path / "built").network.primary.squash.seen == (
        Odd.__init__.__kwdefaults__ | changed
    )
    assert cli("info", "squash", "odd", "--json").exit_code == 0
    with pytest.raises(cz.InputError, match="one of FAST, SLOW"):
        cz.PrimaryCapsules(2, 2, 2, 1, 1, squash={"name": "odd", "mode": "bogus"})


def test_faulty_front_end_is_not_called_too_small(own_registry):
    class ForColour(cz.Frontend):
        def forward(self, inputs):
            return torch.conv2d(inputs, torch.ones(4, 3, 1, 1))

    with pytest.raises(cz.InputError, match="does not suit.*3 channels"):
        cz.create_model("original-capsnet", frontend=ForColour)
