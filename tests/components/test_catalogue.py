"""docs/components.md and docs/plugins.md say what the registry and the checks do."""

import re
from pathlib import Path

import pytest

from capsule_zoo import registry
from capsule_zoo.layers.routed import has_fast_path
from capsule_zoo.registry.options import options_of
from capsule_zoo.testing.conformance import find_suite
from support.components import built_in

DOCS = Path(__file__).parents[2] / "docs"
TABLES = {
    "Routings": "routing",
    "Routing defaults": "routing",
    "Squashes": "squash",
    "Losses": "loss",
    "Decoders": "decoder",
    "Front ends": "frontend",
    "Models": "model",
    "Data sets": "dataset",
    "Readers": "reader",
    "Refiners": "refiner",
}
COLUMNS = {
    "Squash": lambda cls: f"`{cls.default_squash}`" if cls.default_squash else "none",
    "Loss": lambda cls: f"`{cls.default_loss}`" if cls.default_loss else "the model's",
    "Competition": lambda cls: cls.competition,
    "Length in [0, 1)": lambda cls: "yes" if cls.bounded else "no",
    "Options": lambda cls: " ".join(f"`{o.name}={o.default}`" for o in options_of(cls).values()),
}


def table(page, heading):
    section = re.split(r"^#+ ", (DOCS / page).read_text("utf-8"), flags=re.MULTILINE)
    lines = next(text for text in section if text.startswith(f"{heading}\n")).splitlines()
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_every_kind_and_every_checked_column_is_in_the_catalogue():
    assert set(TABLES.values()) == set(registry.KINDS)
    assert set(COLUMNS) <= {
        name for heading in TABLES for name in table("components.md", heading)[0]
    }


@pytest.mark.parametrize(("heading", "kind"), TABLES.items())
def test_a_table_agrees_with_the_registry(heading, kind):
    rows = table("components.md", heading)
    assert sorted(row["Name"].strip("`") for row in rows) == built_in(kind)
    for row in rows:
        for column in COLUMNS.keys() & row.keys():
            cls = registry.load_component(kind, row["Name"].strip("`"))
            assert row[column] == COLUMNS[column](cls), row["Name"]


def test_every_check_is_documented():
    cells = (row["Check"] for row in table("plugins.md", "Conformance checks"))
    names = set()
    for kind in registry.KINDS:
        names |= set(find_suite(kind)(None, None, None).list_checks())
    assert set(re.findall("`(.+?)`", " ".join(cells))) == names


def test_the_code_of_the_plugin_guide_runs_and_passes():
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "plugins.md").read_text("utf-8"), re.DOTALL)
    names = {"__name__": "guide"}
    exec("\n".join(blocks), names)
    assert {result.status for result in names["results"]} == {"passed"}


def test_every_built_in_routing_is_fused():
    assert all(has_fast_path(registry.find("routing", name).load()) for name in built_in("routing"))
