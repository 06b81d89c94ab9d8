"""Downloads, from a server on this machine only."""

import gzip
import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from numpy.testing import assert_array_equal

from capsule_zoo.scenes import open_scene
from capsule_zoo_datasets.download import FILES, RETRIES, RemoteFile, obtain
from support.formats import write_v5


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body = self.server.files.get(self.path)
        if isinstance(body, list):
            body = body.pop(0)
        if body is None:
            self.send_error(403)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        if self.path.endswith(".gz") and self.server.calls_gzip_an_encoding:
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(body[: 100 if "truncated" in self.path else self.server.breaks_after])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSULE_ZOO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def server(monkeypatch, tmp_path, cache, cube, labels):
    """A mirror with a small stand-in for Salinas, whose checksums replace the real ones."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.files, files = [], {}, []
        server.breaks_after, server.calls_gzip_an_encoding = None, False
        for file, array in zip(FILES["salinas"], (cube, labels), strict=True):
            body = write_v5(tmp_path / "served.mat", {"x": array}).read_bytes()
            server.files[f"/salinas/{file.name}"] = body
            checksum = f"sha256:{hashlib.sha256(body).hexdigest()}"
            files.append(RemoteFile(f"{address}/published/{file.name}", checksum))
        monkeypatch.setitem(FILES, "salinas", files)
        monkeypatch.setenv("CAPSULE_ZOO_MIRROR", address)
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("CAPSULE_ZOO_OFFLINE")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_scene_is_downloaded_once(server, cache, cli, cube, labels):
    result = cli("fetch", "Salinas")
    assert result.stdout.split() == [
        str(cache / "salinas" / file.name) for file in FILES["salinas"]
    ]
    scene = open_scene("salinas")
    assert_array_equal(scene.read(), cube)
    assert_array_equal(scene.labels, labels)
    assert scene.class_names[7] == "Celery" and len(server.requests) == 2


@pytest.mark.parametrize("calls_gzip_an_encoding", [False, True])
def test_an_image_set_is_downloaded(server, tmp_path, cli, monkeypatch, calls_gzip_an_encoding):
    body = gzip.compress(b"digits")
    kinds = ("images-idx3", "labels-idx1")
    names = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in kinds]
    server.files = {f"/mnist/{name}": body for name in names}
    server.calls_gzip_an_encoding = calls_gzip_an_encoding
    checksum = f"md5:{hashlib.md5(body).hexdigest()}"
    monkeypatch.setitem(FILES, "mnist", [replace(f, checksum=checksum) for f in FILES["mnist"]])
    assert cli("fetch", "mnist", "--data-dir", tmp_path / "mes données").exit_code == 0
    saved = {path.name: path.read_bytes() for path in (tmp_path / "mes données").iterdir()}
    assert saved == dict.fromkeys(names, body)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"files": {}}, "403 Client Error"),
        ({"files": {"/salinas/Salinas_corrected.mat": b"<html>"}}, "wrong checksum"),
        ({"breaks_after": 100}, "Connection broken"),
    ],
)
def test_a_failed_download_leaves_no_file(server, cache, cli, fault, cause):
    vars(server).update(fault)
    result = cli("fetch", "salinas")
    assert result.exit_code == 2 and cause in result.stderr
    assert all(file.url in result.stderr for file in FILES["salinas"])
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_each_address_is_retried_and_then_the_next_is_tried(server, monkeypatch, tmp_path):
    monkeypatch.delenv("CAPSULE_ZOO_MIRROR")
    body = server.files["/salinas/Salinas_corrected.mat"]
    server.files = {"/truncated": body, "/wrong": b"<html>", "/flaky": [None, b"half", body]}
    paths = ("/truncated", "/wrong", "/flaky", "/never")
    urls = tuple(f"http://127.0.0.1:{server.server_port}{path}" for path in paths)
    (found,) = obtain("salinas", [replace(FILES["salinas"][0], mirrors=urls)], tmp_path / "new")
    assert found.read_bytes() == body and list(found.parent.iterdir()) == [found]
    tried = ("/published/Salinas_corrected.mat", *paths[:3])
    assert server.requests == [path for path in tried for _ in range(1 + RETRIES)]


def test_a_changed_file_is_refused_and_kept_wherever_it_lies(server, cache, cli):
    cli("fetch", "salinas")
    changed = cache / "salinas" / "Salinas_gt.mat"
    changed.write_bytes(b"another version")
    for options in ((), ("--data-dir", cache)):
        refused = cli("fetch", "salinas", *options)
        assert refused.exit_code == 2 and "checksum" in refused.stderr
    assert changed.read_bytes() == b"another version"


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("pavia-university", "e/ee/PaviaU.mat"),
        ("salinas", "f/fa/Salinas_gt.mat"),
        ("ksc", "2/26/KSC.mat"),
        ("botswana", "5/58/Botswana_gt.mat"),
        ("mnist", "t10k-labels-idx1-ubyte.gz"),
        ("fashion-mnist", "train-images-idx3-ubyte.gz"),
        ("smallnorb", "testing-cat.mat.gz"),
    ],
)
def test_offline_it_says_which_files_go_where(cache, cli, name, file):
    result = cli("fetch", name)
    assert result.exit_code == 2
    assert all(text in result.stderr for text in (str(cache / name), file, "--data-dir"))


def test_indian_pines_is_bundled(cli, tmp_path, monkeypatch, caplog):
    assert cli("fetch", "indian_pines").stdout.strip().endswith("indian_pines.h5")
    monkeypatch.chdir(tmp_path)
    scene = open_scene("indian_pines.h5")
    assert scene.shape == (145, 145, 200) and (scene.labels > 0).sum() == 10_249
    assert scene.usable_bands.all() and scene.nodata is None
    assert "bundled" in caplog.text


def test_the_real_mnist_files_have_the_listed_checksums(public_data, cli):
    result = cli("fetch", "mnist", "--data-dir", public_data)
    assert (result.exit_code, result.stderr, len(result.stdout.split())) == (0, "", 4)
