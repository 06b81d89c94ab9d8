"""Finding a data set's files, and downloading those that are missing."""

import os
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pooch

from capsule_zoo import Dataset
from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import require_writable, user_path

RETRIES = 2


@dataclass(frozen=True)
class RemoteFile:
    """A file's publisher, its checksum as ``md5:...`` or ``sha256:...``, and other addresses."""

    url: str
    checksum: str
    mirrors: Sequence[str] = ()
    repacked: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def matches(self, path: Path) -> bool:
        """Say whether the file at ``path`` is this one."""
        algorithm, _, expected = self.checksum.partition(":")
        return pooch.file_hash(str(path), algorithm) in (expected, *self.repacked)


_LISTED = tomllib.loads((Path(__file__).parent / "data" / "downloads.toml").read_text("utf-8"))
FILES = {name: [RemoteFile(**file) for file in facts["files"]] for name, facts in _LISTED.items()}
CLASSES = {name: facts.get("classes", []) for name, facts in _LISTED.items()}


class DownloadedDataset(Dataset):
    """A data set whose files are listed under its ``name`` in ``data/downloads.toml``."""

    name: ClassVar[str]

    def fetch(self) -> list[Path]:
        return obtain(self.name, FILES[self.name], self.data_dir)


def obtain(name: str, files: Sequence[RemoteFile], data_dir: Path | None = None) -> list[Path]:
    """Return where each file of the data set ``name`` is, downloading those that are missing.

    Files are sought in ``data_dir`` if there is one, else in the cache, and downloads go to the
    same place. A file with another checksum is refused, and never replaced. A ``.gz`` file is
    also found unpacked, a form for which no checksum is published.
    """
    cache = user_path(os.environ.get("CAPSULE_ZOO_CACHE") or pooch.os_cache("capsule-zoo"))
    folder = cache / name if data_dir is None else user_path(data_dir)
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
    on_disk = {path.name.lower().replace("-", ""): path for path in sorted(folder.glob("*"))}
    return on_disk.get(name.lower().replace("-", ""), folder / name)


def _download(name: str, file: RemoteFile, folder: Path) -> str | None:
    """Try each of the file's addresses in turn. If none gives it, return why."""
    if os.environ.get("CAPSULE_ZOO_OFFLINE", "0") not in ("", "0"):
        return "CAPSULE_ZOO_OFFLINE forbids downloading it"
    require_writable(folder)
    mirror = os.environ.get("CAPSULE_ZOO_MIRROR")
    urls = [f"{mirror.rstrip('/')}/{name}/{file.name}"] if mirror else [file.url, *file.mirrors]
    # The checksum is of the file as published, which a server must not encode again.
    downloader = pooch.HTTPDownloader(
        timeout=30,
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
            return None
        except OSError as error:
            failures.append(f"{url}: {str(error)[:200]}")
        except ValueError:
            failures.append(f"{url}: it had the wrong checksum")
    return f"could not be downloaded ({'; '.join(failures)})"


def _keep_packed(response: Any, **_: object) -> None:
    """Some servers call a ``.gz`` file's compression an encoding, which requests would undo."""
    response.raw.headers.pop("Content-Encoding", None)
