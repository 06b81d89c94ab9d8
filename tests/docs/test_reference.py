"""The manual against the code. Run this file to write the reference's option tables again."""

import importlib
import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
import typer

import capsule_zoo as cz
from capsule_zoo.images.samples import ImageAugmentSettings
from capsule_zoo.scenes.features.augment import AugmentSettings
from capsule_zoo.scenes.features.preprocessing import PreprocessSettings
from capsule_zoo.sources.opening import DataSettings
from capsule_zoo.testing import check_component
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo_cli.commands.components import option_rows
from capsule_zoo_cli.main import app

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = ROOT / "docs" / "reference.md"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")]
TABLES = re.compile(r"(?<=<!-- options -->\n).*(?=<!-- /options -->)", re.DOTALL)
SECTIONS = {
    "`data`": DataSettings,
    "`train`": TrainSettings,
    "`preprocess`, for scenes": PreprocessSettings,
    "`augment`, for scenes": AugmentSettings,
    "`augment`, for images": ImageAugmentSettings,
}


def option_tables():
    lines = []
    for title, settings in SECTIONS.items():
        lines += ["", f"### {title}", "", "| option | default | meaning |", "| --- | --- | --- |"]
        for row in option_rows(settings):
            assert row["help"], f"{settings.__name__}.{row['name']} is not documented"
            default, meaning = json.dumps(row["default"]).strip('"'), row["help"].replace("``", "`")
            lines.append(f"| `{row['name']}` | `{default}` | {meaning} |")
    return "\n".join(lines) + "\n\n"


def read_section(page, heading):
    return page.read_text("utf-8").partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def list_anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_reference_has_every_option():
    assert TABLES.search(REFERENCE.read_text("utf-8"))[0] == option_tables()


def test_reference_has_every_command():
    cells = re.findall(r"^\| (.+?) \|", read_section(REFERENCE, "Commands"), flags=re.MULTILINE)
    listed = set(re.findall(r"`([a-z][a-z-]*)", " ".join(cells)))
    assert listed == set(typer.main.get_command(app).commands)


def test_reference_lists_exactly_the_public_names():
    listed = defaultdict(set)
    for module, names in re.findall(r"\| `(.+?)` \| (.+) \|", read_section(REFERENCE, "Python")):
        listed[module].update(re.findall(r"`(\w+)`", names))
    assert listed["capsule_zoo"] == set(cz.__all__)
    for name, names in listed.items():
        module = importlib.import_module(name)
        assert names == set(getattr(module, "__all__", names)), name
        assert [each for each in names if not hasattr(module, each)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", read_prose(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_architecture_names_every_layer_and_only_real_paths():
    page = ROOT / "docs" / "architecture.md"
    layers = read_section(page, "Layers")
    folders = [path.parent.name for path in ROOT.glob("capsule_zoo/*/__init__.py")]
    assert [name for name in folders if f"`{name}/`" not in layers] == []
    paths = re.findall(r"`(\w+/[\w/.]*)`", read_section(page, "Where things go"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


@pytest.mark.exhaustive
def test_readme_programs_run(tmp_path, monkeypatch, full_runs):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    names = {"__name__": "readme"}
    exec("\n".join(blocks), names)
    check_component("routing", names["SharpRouting"])
    assert names["result"].metrics["test"]["overall_accuracy"] > 0.8


if __name__ == "__main__":
    REFERENCE.write_text(
        TABLES.sub(lambda _: option_tables(), REFERENCE.read_text("utf-8")), "utf-8"
    )
