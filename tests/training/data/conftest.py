import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ACTFUSE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def make_tree(tmp_path):
    """Writes a plain grey image for each relative path and level, and returns their root."""

    def make(levels, root="set", size=(32, 32)):
        for name, level in levels.items():
            path = tmp_path / root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", size, level).save(path)
        return tmp_path / root

    return make


@pytest.fixture
def pets(make_tree):
    levels = {"train/cat/1.png": 100, "train/dog/1.png": 200}
    return make_tree(levels | {"test/cat/1.png": 101, "test/dog/1.png": 201})


@pytest.fixture
def contents():
    """Each image of a split of plain images, as its class name and level."""

    def read(dataset, split):
        pairs = zip(split.labels.tolist(), split.images[:, 0, 0, 0].tolist(), strict=True)
        return sorted((dataset.classes[label], level) for label, level in pairs)

    return read


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path not in self.server.files:
            return self.send_error(404)
        body = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: self.server.cut])

    def log_message(self, *args):
        pass


class Server(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.cut = {}, [], None

    def offer(self, name, body):
        """The URL and MD5 of `body`, now served."""
        self.files[f"/{name}"] = body
        return f"{self.url}/{name}", hashlib.md5(body).hexdigest()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()
