"""What ranks 1 and up of ``--devices N`` run: the main process's call, read from a JSON file."""

import json
import pkgutil
import sys
from pathlib import Path

if __name__ == "__main__":
    name, positional, keywords = json.loads(Path(sys.argv[1]).read_text())
    pkgutil.resolve_name(name)(*positional, **keywords)
