"""The stores that can hold a replica: those of obstore, and a folder."""

import contextlib
import os
import re
import tempfile
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ..errors import GraphError
from ..storage.connection import sync_directory
from ..storage.locks import copy_access
from .objects import PROBE, Bucket

_GETS_AT_ONCE = 16
# obstore would try for three minutes, and the log's writer waits meanwhile.
_RETRIES: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=10)}
# A store's errors quote its requests, with their signatures and tokens. Only these parts are shown.
_CAUSES = re.compile(
    r"status code: (\d{3}[\w ]*)|<Code>(\w+)</Code>|(Connection\w+|TimedOut|dns error|BadScheme)"
    r"|(Account must be specified|Error performing token request|169\.254\.169\.254)"
)
_MEANINGS = {
    "BadScheme": "plain HTTP is not allowed",
    "169.254.169.254": "no credentials were found",
}


def open_bucket(replica: object) -> Bucket:
    """For a URL or an obstore store. It sends no request."""
    if isinstance(replica, str):
        url = urlsplit(replica) if "[" not in replica else None
        if url and not (url.query or url.fragment or "@" in url.netloc):
            if replica.startswith("file:///"):
                return Folder(Path(unquote(url.path)))
            if url.scheme in ("s3", "gs", "az") and url.netloc:
                return CloudBucket(replica)
    elif type(replica).__name__ == "LocalStore" and (path := getattr(replica, "prefix", None)):
        return Folder(path)
    elif any(kind.__module__.startswith("obstore") for kind in type(replica).__mro__):
        return CloudBucket(replica)
    # The value is not shown, since it may hold a password.
    raise GraphError(
        "invalid_argument",
        "the replica must be an obstore store, or a URL such as s3://bucket/prefix, gs://…, az://… "
        "or file:///absolute/folder, with no query. Credentials come from the environment.",
    )


class CloudBucket:
    def __init__(self, replica: Any) -> None:
        try:
            from obstore import exceptions, store
        except ImportError:
            raise GraphError(
                "replica_unavailable",
                "a replica on an object store needs obstore. Install graphfold[replica].",
            ) from None
        self._taken = exceptions.AlreadyExistsError
        self._store: Any = replica
        self.name = replica if isinstance(replica, str) else f"in the {type(replica).__name__}"
        if isinstance(replica, str):
            with self._explained():
                self._store = store.from_url(replica, retry_config=_RETRIES)

    def create(self, name: str, data: bytes) -> bool:
        with self._explained(), contextlib.suppress(self._taken):
            self._store.put(name, data, mode="create")
            return True
        return False

    def get(self, names: Sequence[str]) -> Iterator[bytes | None]:
        if len(names) == 1:
            yield self._get(names[0])
            return
        with ThreadPoolExecutor(_GETS_AT_ONCE) as pool:
            for start in range(0, len(names), _GETS_AT_ONCE):
                yield from pool.map(self._get, names[start : start + _GETS_AT_ONCE])

    def sizes(self) -> dict[str, int]:
        with self._explained():
            listed = self._store.list_with_delimiter()["objects"]
        return {each["path"]: each["size"] for each in listed}

    def delete(self, names: list[str]) -> None:
        with self._explained():
            self._store.delete(names)

    def _get(self, name: str) -> bytes | None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            return bytes(self._store.get(name).bytes())
        return None

    @contextlib.contextmanager
    def _explained(self) -> Generator[None]:
        try:
            yield
        except Exception as error:  # Some of obstore's errors are built-in ones.
            found = dict.fromkeys("".join(each) for each in _CAUSES.findall(str(error)))
            cause = ", ".join(_MEANINGS.get(each, each) for each in found) or type(error).__name__
            raise _unavailable(self, cause, "its URL, the credentials and the network") from None


class Folder:
    """obstore's LocalStore syncs nothing, and hides the drafts that a kill leaves."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = path.absolute().as_uri()

    def create(self, name: str, data: bytes) -> bool:
        with self._explained():
            if name == PROBE and not self._path.exists():
                self._path.mkdir(mode=0o700, exist_ok=True)
                sync_directory(self._path.parent)
            with tempfile.NamedTemporaryFile(prefix=f"{name}.", dir=self._path) as draft:
                copy_access(self._path / PROBE, Path(draft.name))
                draft.write(data)
                draft.flush()
                os.fsync(draft.fileno())
                try:
                    os.link(draft.name, self._path / name)
                except FileExistsError:
                    return False
            sync_directory(self._path)
        return True

    def get(self, names: Sequence[str]) -> Iterator[bytes | None]:
        for name in names:
            data = None
            with self._explained(), contextlib.suppress(FileNotFoundError):
                data = (self._path / name).read_bytes()
            yield data

    def sizes(self) -> dict[str, int]:
        with self._explained():
            sizes = dict.fromkeys(os.listdir(self._path), 0)
            for name in sizes:
                with contextlib.suppress(FileNotFoundError):
                    sizes[name] = (self._path / name).stat().st_size
        return sizes

    def delete(self, names: list[str]) -> None:
        with self._explained():
            for name in names:
                (self._path / name).unlink(missing_ok=True)
            sync_directory(self._path)

    @contextlib.contextmanager
    def _explained(self) -> Generator[None]:
        try:
            yield
        except OSError as error:
            raise _unavailable(self, error.strerror, "the folder and its disk") from None


def _unavailable(bucket: Bucket, cause: object, suspects: str) -> GraphError:
    return GraphError(
        "replica_unavailable", f"the replica {bucket.name} failed ({cause}). Check {suspects}."
    )
