"""A Hugging Face Hub on loopback, which serves the folders OWNER/NAME under a root."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import transformers
from huggingface_hub import constants
from huggingface_hub.hf_api import api

COMMIT = "0" * 40


@contextmanager
def hub(root):
    """Yields the list of the files that were fetched. A repository with a file named gated refuses everyone."""
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = unquote(urlsplit(self.path).path).strip("/").split("/")
            is_listing = parts[0] == "api"
            owner, name, *rest = parts[2:] if is_listing else parts
            folder = root / owner / name
            if not folder.is_dir():
                return self.answer(404, {"X-Error-Code": "RepoNotFound"})
            if (folder / "gated").exists():
                return self.answer(401, {"X-Error-Code": "GatedRepo"})
            if is_listing:
                return self.answer(200, {}, json.dumps(listing(folder, rest)).encode())
            file = folder.joinpath(*rest[2:])
            if not file.is_file():
                return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            if self.command == "GET":
                fetched.append("/".join(rest[2:]))
            return self.answer(200, {"ETag": digest(file), "X-Repo-Commit": COMMIT}, file.read_bytes())

        do_HEAD = do_GET

        def answer(self, status, headers, body=b""):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        patch.setenv("NO_PROXY", "127.0.0.1")
        for client in (api, transformers.utils.hub.hf_api()):
            patch.setattr(client, "endpoint", address)
        patch.setattr(constants, "ENDPOINT", address)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(root / ".cache"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        try:
            yield fetched
        finally:
            server.shutdown()


def digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


def listing(folder, rest):
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    if rest[:1] == ["tree"]:
        within = {path: file for path, file in files.items() if path.startswith("/".join(rest[2:]))}
        return [
            {"type": "file", "path": path, "size": f.stat().st_size, "oid": digest(f)} for path, f in within.items()
        ]
    return {"id": folder.name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
