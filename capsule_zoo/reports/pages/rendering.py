"""One self-contained HTML page: a template in which every value is escaped, and inline pictures."""

import base64
import io
from importlib.metadata import version
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import NDArray
from PIL import Image

from capsule_zoo._base.files import StrPath, write_text
from capsule_zoo._base.text import percent

_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"percent": percent, "thousands": "{:,}".format}


def write_page(path: StrPath, template: str, **values: Any) -> None:
    """Fill ``templates/<template>.html.template`` and write it."""
    page = _TEMPLATES.get_template(f"{template}.html.template")
    write_text(path, page.render(version=version("capsule-zoo"), **values))


def inline_picture(rgb: NDArray[Any], *, lossy: bool = False) -> str:
    """Return (rows, cols, 3) bytes as a ``data:`` address."""
    file, kind = io.BytesIO(), "jpeg" if lossy else "png"
    Image.fromarray(np.ascontiguousarray(rgb, np.uint8)).save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
