"""A stand-in for the Hugging Face hub on loopback, which serves folders and notes every request."""

import contextlib
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote

COMMIT = "c0ffee" + "0" * 34


@dataclass
class MockHub:
    folders: dict
    requests: list = field(default_factory=list)
    endpoint: str = ""
    serves_ranges: bool = True

    def intercept(self, method, path):
        """Replace it with a function that may return a status to answer with."""

    def answer(self, path, form):
        path = unquote(path.partition("?")[0])
        if match := re.fullmatch(r"/api/\w+/([^/]+/[^/]+)(?:/(\w[\w-]*)/\w+/?(.*))?", path):
            if match[1] not in self.folders:
                return 404, {"X-Error-Code": "RepoNotFound"}, b""
            return self._about(*match.groups(), form)
        match = re.match(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/\w+/(.+)", path)
        if not match or match[1] not in self.folders:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if (content := self._files(match[1]).get(match[2])) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        return 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content

    def _about(self, repository, question, folder, form):
        files = self._files(repository)
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            | _as_large_file(name, content)
            for name, content in files.items()
        ]
        folders = {str(parent) for name in files for parent in Path(name).parents[:-1]}
        entries += [{"type": "directory", "path": name, "oid": "0"} for name in sorted(folders)]
        if question == "paths-info":
            found = [entry for entry in entries if entry["path"] in form["paths"]]
        elif question != "tree":
            found = {"id": repository, "sha": COMMIT}
        elif folder and folder not in folders:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        else:
            is_deep, above = form.get("recursive", [""])[0].lower() == "true", Path(folder)
            found = [one for one in entries if above in Path(one["path"]).parents[: None if is_deep else 1]]
        return 200, {}, json.dumps(found).encode()

    def _files(self, repository):
        root = Path(self.folders[repository])
        return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def _as_large_file(name, content):
    pointer = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return {"lfs": pointer} if name.endswith(".parquet") else {}


@contextlib.contextmanager
def mock_hub(folders, cache, monkeypatch):
    """Serves `folders`, by hub id, to this process, which gets an empty cache."""
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    hub = MockHub(folders)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hub.requests.append(f"{self.command} {self.path}")
            refusal = hub.intercept(self.command, self.path)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            form = parse_qs(body or self.path.partition("?")[2])
            status, headers, content = (refusal, {}, b"") if refusal else hub.answer(self.path, form)
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if span and status == 200 and hub.serves_ranges:
                status, content = 206, content[int(span[1]) : int(span[2]) + 1]
            self.send_response_only(status)
            for name, value in {**headers, "Content-Length": len(content)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_HEAD = do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        hub.endpoint = f"http://127.0.0.1:{server.server_port}"
        template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**{**vars(time), "sleep": lambda seconds: None}))
        try:
            yield hub
        finally:
            server.shutdown()


@contextlib.contextmanager
def mock_dataset_hub(folders, cache, monkeypatch):
    """The same for `datasets`, which would also ask two other hosts."""
    from datasets import config
    from huggingface_hub import HfFileSystem, constants

    from rayft.data.reading.hub_files import files_with_images, hub_builder

    with mock_hub(folders, cache / "hub", monkeypatch) as hub:
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(cache / "assets"))
        monkeypatch.setattr(config, "HF_ENDPOINT", hub.endpoint)
        monkeypatch.setattr(config, "HF_DATASETS_CACHE", cache / "datasets")
        monkeypatch.setenv("HF_DATASETS_CACHE", str(cache / "datasets"))
        for name in ("HF_HUB_OFFLINE", "HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT"):
            monkeypatch.setattr(config, name, False)
        HfFileSystem.clear_instance_cache()
        hub_builder.cache_clear()
        files_with_images.cache_clear()
        yield hub
