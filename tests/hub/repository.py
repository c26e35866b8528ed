"""The stand-in's repositories: commits are dicts of files, and branches point to them."""

import hashlib
from fnmatch import fnmatch


def is_lfs(path):
    return path.endswith((".parquet", ".arrow", ".png"))


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Repository:
    def __init__(self, name, private):
        self.name, self.private = name, private
        self.commits, self.refs, self.pull_requests = {}, {}, []
        self.commit({".gitattributes": b"*.parquet filter=lfs\n"})

    def resolve(self, revision):
        return revision if revision in self.commits else self.refs.get(revision)

    def files(self, revision="main"):
        return self.commits.get(self.resolve(revision), {})

    def commit(self, changes, revision="main"):
        """Sets files, and removes those that are None."""
        files = {path: data for path, data in (self.files(revision) | changes).items() if data is not None}
        self.refs[revision] = hashlib.sha1(f"{self.name} {len(self.commits)}".encode()).hexdigest()
        self.commits[self.refs[revision]] = files
        return self.refs[revision]

    def ignores(self, path, revision):
        return any(
            fnmatch(path, line) for line in self.files(revision).get(".gitignore", b"").decode().split()
        )

    def tree(self, revision, folder, recursive):
        entries, start = {}, f"{folder}/" if folder else ""
        for path, data in sorted(self.files(revision).items()):
            if not path.startswith(start):
                continue
            parts = path.removeprefix(start).split("/")
            for depth in range(1, len(parts) if recursive else min(len(parts), 2)):
                parent = start + "/".join(parts[:depth])
                entries[parent] = {"type": "directory", "path": parent, "oid": "0" * 40, "size": 0}
            if recursive or len(parts) == 1:
                entries[path] = self.entry(path, data)
        return list(entries.values())

    def entry(self, path, data):
        entry = {"type": "file", "path": path, "size": len(data), "oid": blob_id(data)}
        if is_lfs(path):
            entry |= {"oid": "1" * 40, "lfs": {"oid": sha256(data), "size": len(data), "pointerSize": 130}}
        return entry
