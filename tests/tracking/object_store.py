"""An object store in memory: no append, no rename, and a hook before each operation."""

import contextlib
import io

from rayft.storage.folder import Folder


class Store:
    def __init__(self, objects=None):
        self.objects = dict(objects or {})
        self.before_read = self.before_change = self.after_change = lambda: None

    def folder(self):
        return ObjectFolder(self, "")


class ObjectFolder(Folder):
    def __init__(self, store, prefix):
        self.store, self.prefix = store, prefix
        self.uri = f"s3://bucket/run/{prefix}".rstrip("/")

    def __truediv__(self, name):
        return ObjectFolder(self.store, f"{self.prefix}{name}/")

    def open_read(self, name):
        if not self.exists(name):
            raise FileNotFoundError(name)
        return io.BytesIO(self.store.objects[self.prefix + name])

    @contextlib.contextmanager
    def open_write(self, name):
        yield (file := io.BytesIO())
        self.store.before_change()
        self.store.objects[self.prefix + name] = file.getvalue()
        self.store.after_change()

    def files(self):
        self.store.before_read()
        objects = self.store.objects.items()
        return {key[len(self.prefix) :]: len(value) for key, value in objects if key.startswith(self.prefix)}

    def children(self):
        return sorted({name.partition("/")[0] for name in self.files()})

    def exists(self, name):
        return name in self.files()

    def delete(self, name):
        self.store.before_change()
        self.store.objects.pop(self.prefix + name, None)
        self.store.after_change()

    def delete_all(self):
        for name in self.files():
            self.delete(name)
