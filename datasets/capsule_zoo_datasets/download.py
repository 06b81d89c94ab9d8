"""Finding a data set's files, and downloading those that are missing."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pooch

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import require_writable, user_path

CACHE_VARIABLE = "CAPSULE_ZOO_CACHE"
MIRROR_VARIABLE = "CAPSULE_ZOO_MIRROR"
OFFLINE_VARIABLE = "CAPSULE_ZOO_OFFLINE"
TIMEOUT_SECONDS = 30
RETRIES = 2


@dataclass(frozen=True)
class RemoteFile:
    """A file's publisher, its checksum as ``md5:...`` or ``sha256:...``, and other addresses."""

    url: str
    checksum: str
    mirrors: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def matches(self, path: Path) -> bool:
        """Say whether the file at ``path`` is this one."""
        algorithm, _, expected = self.checksum.partition(":")
        return pooch.file_hash(str(path), algorithm) == expected


def cache_dir() -> Path:
    """Return the folder that downloads go to, with a folder in it for each data set."""
    return user_path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("capsule-zoo"))


def obtain(name: str, files: Sequence[RemoteFile], data_dir: Path | None = None) -> list[Path]:
    """Return where each file of the data set ``name`` is, downloading those that are missing.

    Files are sought in ``data_dir`` if there is one, else in the cache, and downloads go to the
    same place. A file with another checksum is refused, and never replaced. A ``.gz`` file is
    also found unpacked, a form for which no checksum is published.
    """
    folder = cache_dir() / name if data_dir is None else user_path(data_dir)
    paths = []
    for file in files:
        path = _find(name, file, folder)
        if path is None:
            path = folder / file.name
            if failure := _download(name, file, folder):
                missing = "".join(f"\n  {f.url}" for f in files if not _find(name, f, folder))
                raise InputError(
                    f"{name}: {file.name} is not in {folder} and {failure}. Put these files there, "
                    f"or pass the folder that holds them as --data-dir:{missing}"
                )
        elif path.suffix.lower() == Path(file.name).suffix and not file.matches(path):
            other_way = "unpack it" if file.name.endswith(".gz") else "pass its path to --data"
            raise InputError(
                f"{path}: its checksum is not that of the published {name} file, so it is damaged "
                f"or another version. Remove it to download it again, or {other_way} to use it."
            )
        paths.append(path)
    return paths


def _find(name: str, file: RemoteFile, folder: Path) -> Path | None:
    """Look in the folder, then in the sub-folders that we or torchvision would have made."""
    unpacked = file.name.removesuffix(".gz").lower()
    for place in (folder, _child(folder, name), _child(_child(folder, name), "raw")):
        for spelling in (file.name, unpacked, unpacked.replace("-idx", ".idx")):
            if (path := _child(place, spelling)).is_file():
                return path
    return None


def _child(folder: Path, name: str) -> Path:
    """Return ``folder / name``, in the letter case and hyphenation that it has on disk."""

    def plain(text: str) -> str:
        return text.lower().replace("-", "")

    try:
        found = sorted(path for path in folder.iterdir() if plain(path.name) == plain(name))
    except OSError:
        found = []
    return found[0] if found else folder / name


def _download(name: str, file: RemoteFile, folder: Path) -> str | None:
    """Try each of the file's addresses in turn. If none gives it, return why."""
    if os.environ.get(OFFLINE_VARIABLE, "0") not in ("", "0"):
        return f"{OFFLINE_VARIABLE} forbids downloading it"
    require_writable(folder)
    mirror = os.environ.get(MIRROR_VARIABLE)
    urls = [f"{mirror.rstrip('/')}/{name}/{file.name}"] if mirror else [file.url, *file.mirrors]
    # The checksum is of the file as published, which a server must not encode again.
    downloader = pooch.HTTPDownloader(
        timeout=TIMEOUT_SECONDS,
        chunk_size=1 << 16,
        headers={"Accept-Encoding": "identity"},
        hooks={"response": _keep_packed} if file.name.endswith(".gz") else None,
        progressbar=sys.stderr.isatty(),
    )
    pooch.get_logger().setLevel("WARNING")
    failures = []
    for url in urls:
        notice(f"Downloading {url} to {folder}.")
        source = pooch.Pooch(
            folder, "", {file.name: file.checksum}, {file.name: url}, retry_if_failed=RETRIES
        )
        try:
            source.fetch(file.name, downloader=downloader)
        except (OSError, ValueError) as error:
            failures.append(f"{url}: {_describe_failure(error)}")
        else:
            return None
    return f"could not be downloaded ({'; '.join(failures)})"


def _keep_packed(response: Any, **_: object) -> None:
    """Some servers call a ``.gz`` file's compression an encoding, which requests would undo."""
    response.raw.headers.pop("Content-Encoding", None)


def _describe_failure(error: OSError | ValueError) -> str:
    if not isinstance(error, OSError):
        return "it had the wrong checksum"
    response = getattr(error, "response", None)
    if response is not None:
        return f"the server answered {response.status_code} {response.reason}"
    return error.strerror or f"no connection, or it broke: {type(error).__name__}"
