"""The manual against the code. Run this file to write the reference's option tables again."""

import json
import re
from pathlib import Path

import pytest

import capsule_zoo as cz
from capsule_zoo.images.augmentation import ImageAugmentSettings
from capsule_zoo.scenes.features.augment import AugmentSettings
from capsule_zoo.scenes.features.preprocessing import PreprocessSettings
from capsule_zoo.sources.opening import DataSettings
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.workflows.catalogue import option_rows
from capsule_zoo_cli.main import app

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = ROOT / "docs" / "reference.md"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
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


def test_reference_has_every_option_command_and_public_name():
    text = REFERENCE.read_text("utf-8")
    assert TABLES.search(text)[0] == option_tables()
    assert [c.name for c in app.registered_commands if f"| `{c.name}" not in text] == []
    assert [name for name in cz.__all__ if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


if __name__ == "__main__":
    REFERENCE.write_text(
        TABLES.sub(lambda _: option_tables(), REFERENCE.read_text("utf-8")), "utf-8"
    )
