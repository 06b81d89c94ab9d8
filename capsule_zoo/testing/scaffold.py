"""Writing a new plugin package."""

import re
from pathlib import Path
from string import Template

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import Output, StrPath, claim_outputs, user_path, write_text
from capsule_zoo.registry import canonical, entries, require_kind

_NAME = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")


def new_plugin(kind: str, name: str, out: StrPath | None = None, *, force: bool = False) -> Path:
    """Write an installable package with a small working component and its test; return its folder.

    ``out`` is a new or empty folder, by default ``<name>-<kind>``. ``force`` accepts one that is in
    use, but a file that was edited is still not replaced.
    """
    kind, name = require_kind(kind), canonical(name)
    if not _NAME.fullmatch(name):
        raise InputError(
            f"'{name}' cannot name a {kind}. Start with a letter from a to z, and go on with "
            "letters, digits and single hyphens."
        )
    for entry in entries(kind).values():
        if entry.name == name:
            raise InputError(
                f"{entry.provider} already provides the {kind} '{name}', and a second would make "
                f"that name ambiguous. Choose another, such as my-{name}."
            )
    distribution = name if name.endswith(f"-{kind}") else f"{name}-{kind}"
    module = distribution.replace("-", "_")
    folder = user_path(distribution if out is None else out)
    if folder.exists() and (not folder.is_dir() or (any(folder.iterdir()) and not force)):
        raise InputError(f"{folder}: is in use. Give a new or empty folder as --out.")
    cls = "".join(word.capitalize() for word in distribution.split("-"))
    values = {"kind": kind, "name": name, "distribution": distribution, "module": module}
    files = {
        f"{module}.py": f"{kind}.py",
        f"tests/test_{module}.py": "test_reader.py" if kind == "reader" else "test.py",
        "README.md": "README.md",
        "pyproject.toml": "pyproject.toml",
    }
    templates = Path(__file__).with_name("templates")
    texts = {}
    for file_name, template in files.items():
        source = (templates / f"{template}.template").read_text("utf-8")
        texts[folder / file_name] = Template(source).substitute(values, cls=cls)
    outputs = [Output(path, lambda file: file.read_text("utf-8") == texts[file]) for path in texts]
    with claim_outputs(outputs, force=force):
        for path, text in texts.items():
            write_text(path, text)
    return folder
