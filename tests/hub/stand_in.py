"""A Hub on 127.0.0.1, with the routes that the unmodified clients use for datasets."""

import base64
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import yaml

from tests.hub.repository import Repository, blob_id, is_lfs, sha256

WRITER, READER = "hf_" + "w" * 34, "hf_" + "r" * 34
USER = "me"
LICENSES = {"mit", "apache-2.0", "cc-by-4.0", "other"}
PAGE = 25

_REPO = r"datasets/(?P<repo>[^/]+/[^/]+?)"
_ROUTES = {
    "whoami": r"GET /api/whoami-v2",
    "validate": r"POST /api/validate-yaml",
    "create": r"POST /api/repos/create",
    "upload": r"PUT /lfs/(?P<oid>\w+)",
    "info": rf"GET /api/{_REPO}(/revision/(?P<revision>.+))?",
    "may_write": rf"GET /api/{_REPO}/auth-check/write",
    "branch": rf"POST /api/{_REPO}/branch/(?P<name>.+)",
    "discussions": rf"GET /api/{_REPO}/discussions",
    "tree": rf"GET /api/{_REPO}/tree/(?P<revision>[^/]+)(/(?P<folder>.*))?",
    "paths": rf"POST /api/{_REPO}/paths-info/(?P<revision>.+)",
    "preupload": rf"POST /api/{_REPO}/preupload/(?P<revision>.+)",
    "batch": rf"POST /{_REPO}\.git/info/lfs/objects/batch",
    "commit": rf"POST /api/{_REPO}/commit/(?P<revision>.+)",
    "xet_token": rf"GET /api/{_REPO}/xet-write-token/(?P<revision>.+)",
    "xet_chunks": r"GET /xet/v\d/chunks/.+",
    "xet_block": r"POST /xet/v\d/xorbs/.+",
    "resolve": rf"(GET|HEAD) /{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
}


@dataclass
class Reply(Exception):
    status: int = 200
    body: object = None
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    path: str
    query: dict
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def token(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ")


def _error(status, code):
    return Reply(status, {"error": code}, {"X-Error-Code": code})


class StandIn:
    """`faults[route]` lists what happens to the next requests: None for nothing, a status, or a function
    that is given the usual handler, and returns the reply."""

    def __init__(self):
        self.reset()
        self._lock = threading.Lock()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self.server.hub, self.url = self, f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def reset(self):
        self.repos, self.blobs, self.faults, self.requests = {}, {}, {}, []

    def add(self, name, files=None, private=True):
        self.repos[name] = Repository(name, private)
        if files:
            self.repos[name].commit(files)
        return self.repos[name]

    def asked(self, route):
        """The method and path of each request to a route."""
        return [line for name, line in self.requests if name == route]

    def answer(self, method, request):
        line = f"{method} {request.path}"
        route = next((name for name, pattern in _ROUTES.items() if re.fullmatch(pattern, line)), None)
        if route is None:
            return _error(404, "NoSuchRoute")
        values = {
            key: unquote(text or "") for key, text in re.fullmatch(_ROUTES[route], line).groupdict().items()
        }

        def usual():
            with self._lock:
                try:
                    return getattr(self, f"_{route}")(request, **self._find(request, values))
                except Reply as reply:
                    return reply

        self.requests.append((route, line))
        fault = self.faults[route].pop(0) if self.faults.get(route) else None
        if isinstance(fault, int):
            return Reply(fault, b"<html>Try again</html>", {"Retry-After": "7"} if fault == 429 else {})
        return fault(usual) if fault else usual()

    def _find(self, request, values):
        if "repo" in values:
            repo = self.repos.get(values["repo"])
            if repo is None or (repo.private and request.token not in (WRITER, READER)):
                raise _error(404 if request.token else 401, "RepoNotFound")
            values = values | {"repo": repo}
        if "revision" in values:
            values["revision"] = values["revision"] or "main"
            if not repo.resolve(values["revision"]):
                raise _error(404, "RevisionNotFound")
        return values

    def _whoami(self, request):
        return Reply(body={"name": USER}) if request.token in (WRITER, READER) else Reply(401)

    def _may_write(self, request, repo=None):
        if request.token != WRITER:
            raise Reply(403, {"error": "read-only token"})
        return Reply()

    def _validate(self, request):
        metadata = yaml.safe_load(request.json["content"].split("---\n")[1])
        errors = [] if metadata.get("license", "mit") in LICENSES else [{"message": "unknown license"}]
        return Reply(400 if errors else 200, {"errors": errors, "warnings": []})

    def _create(self, request):
        self._may_write(request)
        name = f"{request.json['organization']}/{request.json['name']}"
        status = 409 if name in self.repos else 200
        if status == 200:
            self.add(name, private=request.json.get("visibility") == "private")
        return Reply(status, {"url": f"{self.url}/datasets/{name}"})

    def _info(self, request, repo, revision):
        return Reply(body={"id": repo.name, "sha": repo.resolve(revision), "private": repo.private})

    def _branch(self, request, repo, name):
        self._may_write(request)
        repo.refs.setdefault(name, repo.refs["main"])
        return Reply()

    def _discussions(self, request, repo):
        usual = {"author": {"name": USER}, "createdAt": "2025-01-01T00:00:00.000Z", "status": "open"}
        usual |= {"repo": {"name": repo.name, "type": "dataset"}, "isPullRequest": True}
        found = [usual | {"title": title, "num": at} for at, title in enumerate(repo.pull_requests, 1)]
        return Reply(body={"count": len(found), "start": 0, "discussions": found})

    def _tree(self, request, repo, revision, folder):
        entries = repo.tree(revision, folder, request.query.get("recursive", "").lower() == "true")
        if not entries:
            raise _error(404, "EntryNotFound")
        stop = int(request.query.get("cursor", 0)) + PAGE
        link = f'<{self.url}{request.path}?{urlencode(request.query | {"cursor": stop})}>; rel="next"'
        return Reply(200, entries[stop - PAGE : stop], {"Link": link} if stop < len(entries) else {})

    def _paths(self, request, repo, revision):
        paths = [value for key, value in parse_qsl(request.body.decode()) if key == "paths"]
        return Reply(body=[entry for entry in repo.tree(revision, "", True) if entry["path"] in paths])

    def _preupload(self, request, repo, revision):
        if not (request.query.get("create_pr") or revision.startswith("refs/pr/")):
            self._may_write(request)
        files = []
        for path in (file["path"] for file in request.json["files"]):
            data, mode = repo.files(revision).get(path), "lfs" if is_lfs(path) else "regular"
            oid = data and (sha256(data) if is_lfs(path) else blob_id(data))
            files.append(
                {"path": path, "uploadMode": mode, "shouldIgnore": repo.ignores(path, revision), "oid": oid}
            )
        return Reply(body={"files": files})

    def _batch(self, request, repo):
        objects = request.json["objects"]
        for each in objects:
            if each["oid"] not in self.blobs:
                each["actions"] = {"upload": {"href": f"{self.url}/lfs/{each['oid']}"}}
        return Reply(body={"objects": objects})

    def _upload(self, request, oid):
        self.blobs[sha256(request.body)] = request.body
        return Reply(200 if oid in self.blobs else 400)

    def _xet_token(self, request, repo, revision):
        store, token, expiry = f"{self.url}/xet", "xet", 2**32
        headers = {"X-Xet-Cas-Url": store, "X-Xet-Access-Token": token, "X-Xet-Token-Expiration": expiry}
        return Reply(200, {"casUrl": store, "accessToken": token, "exp": expiry}, headers)

    def _xet_chunks(self, request):
        return Reply(404)

    def _xet_block(self, request):
        """Only Xet's failures are played, through `faults`: this store keeps nothing."""
        return Reply(501)

    def _commit(self, request, repo, revision):
        header, *lines = (json.loads(line) for line in request.body.splitlines())
        if header["value"].get("parentCommit", repo.refs[revision]) != repo.refs[revision]:
            raise Reply(412, {"error": "A commit has happened since"})
        changes = {}
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "deletedFile" and value["path"] not in repo.files(revision):
                raise _error(404, "EntryNotFound")
            content = base64.b64decode(value["content"]) if key == "file" else None
            changes[value["path"]] = self.blobs[value["oid"]] if key == "lfsFile" else content
        url = f"{self.url}/datasets/{repo.name}"
        if request.query.get("create_pr"):
            repo.pull_requests.append(header["value"]["summary"])
            base, revision = revision, f"refs/pr/{len(repo.pull_requests)}"
            repo.refs[revision] = repo.refs[base]
        elif not revision.startswith("refs/pr/"):
            self._may_write(request)
        commit = repo.commit(changes, revision)
        discussion = f"{url}/discussions/{len(repo.pull_requests)}"
        return Reply(
            body={"commitOid": commit, "commitUrl": f"{url}/commit/{commit}", "pullRequestUrl": discussion}
        )

    def _resolve(self, request, repo, revision, path):
        headers, data = {"X-Repo-Commit": repo.resolve(revision)}, repo.files(revision).get(path)
        if data is None:
            return Reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = f'"{sha256(data) if is_lfs(path) else blob_id(data)}"'
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
            return Reply(200, data, headers)
        start, stop = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
        return Reply(
            206, data[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
        )


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(url.path, dict(parse_qsl(url.query)), self.headers, body)
        reply = self.server.hub.answer(self.command, request)
        is_raw = isinstance(reply.body, bytes)
        data = reply.body if is_raw else json.dumps({} if reply.body is None else reply.body).encode()
        kind = "application/octet-stream" if is_raw else "application/json"
        # The client may have stopped waiting.
        with suppress(ConnectionError):
            self.send_response(reply.status)
            for key, value in (reply.headers | {"Content-Length": len(data), "Content-Type": kind}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else data)

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *arguments):
        pass
