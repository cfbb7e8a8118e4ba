"""A published model's files: in a folder, or fetched by name into huggingface_hub's cache."""

import contextlib
import functools
import json
import os
import re
from pathlib import Path

from purenet.interop import ADAPTER, NO_PICKLES, adapter_error, shard_names
from purenet.models._family import CONFIG, Config

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
UNFINISHED = ".purenet-model-*.partial"  # Matches what a killed `save` leaves behind.

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILES = (".bin", ".ckpt", ".json", ".pt", ".pth", ".safetensors", ".zip")
_PATIENCE = 3  # Seconds to wait for the Hub where the cache can stand in.


class Folder:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = os.fspath(source)

    def find(self, name: str) -> Path | None:
        path = Path(self.source).expanduser() / name
        return path if path.is_file() else None

    def settings(self, name: str) -> Config | None:
        if (path := self.find(name)) is None:
            return None
        try:
            settings = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not whole JSON ({error}); fetch it again") from None
        if not isinstance(settings, dict):
            raise ValueError(f"{path} must hold settings by name, not a {type(settings).__name__}")
        return settings

    def config(self) -> Config:
        if (config := self.settings(CONFIG)) is not None:
            return config
        if self.find(ADAPTER):
            raise adapter_error(self.source)
        if any(Path(self.source).expanduser().glob(UNFINISHED)):
            raise self.lacks(CONFIG, "a save to this folder was cut off, so save the model again")
        raise self.lacks(CONFIG, "for weights alone, write the model and use pn.load_torch")

    def weights(self) -> Path:
        """The one file or, as transformers has it, only else the index, with its shards at hand."""
        if path := self.find(WEIGHTS):
            return path
        if (index := self.find(INDEX)) is None:
            raise self.lacks(f"{WEIGHTS} or {INDEX}", NO_PICKLES)
        for name in shard_names(index):
            if self.find(name) is None:
                raise self.lacks(f"shard {name!r}", f"{INDEX} names it, so it must lie beside that")
        return index

    def lacks(self, what: str, advice: str) -> OSError:
        return FileNotFoundError(f"{self.source} has no {what}; {advice}")


class Repository(Folder):
    """Fetches each file when it is first needed, so a refused model costs only its config.

    A file counts as absent only if the Hub has said so, or if the Hub gives nothing at all and the
    cache holds the whole model. Every other failure is an error.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        try:
            import huggingface_hub.errors
        except ImportError:
            raise ImportError(
                f"{name!r} is no folder, and loading by name needs huggingface_hub; "
                "install it, or purenet[hub]"
            ) from None
        super().__init__(name)
        self._hub = huggingface_hub
        self._revision = revision
        self._commit = revision if re.fullmatch("[0-9a-f]{40}", revision or "") else None
        self._offline = os.getenv("PURENET_OFFLINE", "").lower() not in ("", "0", "false", "no")

    def cached(self) -> Folder | None:
        """The folder of the cache that has this revision's config."""
        config = self._hub.try_to_load_from_cache(self.source, CONFIG, revision=self._revision)
        return Folder(Path(config).parent) if isinstance(config, str) else None

    def find(self, name: str) -> Path | None:
        if self._commit:  # A commit never changes, so what the cache knows of it holds.
            known = self._hub.try_to_load_from_cache(self.source, name, revision=self._commit)
            if known is not None:
                return Path(known) if isinstance(known, str) else None
        path = self._stand_in.find(name) if self._stand_in else self._downloaded(name)
        if path is not None:
            commit = path.parents[len(Path(name).parts) - 1].name
            if self._commit not in (None, commit):
                raise OSError(f"{self.source} changed on the hub as it was fetched; load it again")
            self._commit = commit
        return path

    def lacks(self, what: str, advice: str) -> OSError:
        at = f" at the revision {self._revision!r}" if self._revision else ""
        return FileNotFoundError(
            f"{self.source!r} is no folder, and the hub has no {what} of that name{at}; {advice}"
        )

    @functools.cached_property
    def _stand_in(self) -> Folder | None:
        """The cache's copy, if that is whole and the Hub is away or does not let us in."""
        if (cached := self.cached()) is None:
            return None
        try:
            cached.weights()
        except FileNotFoundError:
            return None
        if self._offline:
            return cached
        try:
            url = self._hub.hf_hub_url(self.source, CONFIG, revision=self._revision)
            self._hub.get_hf_file_metadata(url, timeout=_PATIENCE)
        except Exception:  # Its versions raise the errors of different HTTP libraries.
            return cached
        return None

    def _downloaded(self, name: str) -> Path | None:
        download = functools.partial(self._hub.hf_hub_download, local_files_only=self._offline)
        try:
            return Path(download(self.source, name, revision=self._revision))
        except self._hub.errors.LocalEntryNotFoundError as error:  # It wraps most failures.
            if _status(cause := error.__cause__ or error) == 404:  # As a mirror says it.
                return None
            raise self._failure(name, cause) from None
        except self._hub.errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise self._failure(name, error) from None

    def _failure(self, name: str, cause: BaseException) -> OSError:
        status, said = _status(cause), " ".join(str(cause).split())
        if status is None:
            why = f"the hub cannot be reached, or its file not be stored ({said})"
            return ConnectionError(
                f"{self.source!r} is no folder, the cache has no {name} of that name, and "
                f"{'PURENET_OFFLINE forbids the download' if self._offline else why}; "
                "load it once with a network, or pass a folder that holds its files"
            )
        advice = "check the name and the revision, and set HF_TOKEN for a gated or private one"
        is_unknown = status == 404 or type(cause) is self._hub.errors.RepositoryNotFoundError
        return (FileNotFoundError if is_unknown else OSError)(
            f"{self.source!r} is no folder, and the hub answered {status} for its {name} ({said}); "
            f"{advice if status in (401, 403, 404) else 'try again later'}"
        )


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def version_of(path: str | os.PathLike[str]) -> str:
    """A text that changes whenever the file is written again."""
    status = Path(path).stat()
    return f"{status.st_size} bytes at {status.st_mtime_ns}"


def open_source(source: str | os.PathLike[str], revision: str | None) -> Folder:
    """The Hub is asked only for what looks like a name and unlike a path."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"expected a model's name or folder, got {type(source).__name__}")
    path = Path(source).expanduser()
    if os.fspath(source) and path.is_dir():
        if revision is not None:
            raise ValueError(f"{source} is a folder, which has no revisions; leave revision out")
        return Folder(source)
    if path.is_file():
        raise NotADirectoryError(f"{source} is a file; pass the folder of {CONFIG} and {WEIGHTS}")
    if not isinstance(source, str) or not _NAME.fullmatch(source) or path.suffix in _FILES:
        raise FileNotFoundError(
            f"{os.fspath(source)!r} is neither a folder nor a name such as 'timm/resnet18.a1_in1k'"
        )
    if revision is not None or not os.path.lexists(path.parts[0]):
        return Repository(source, revision)
    with contextlib.suppress(ImportError, ValueError):  # The latter is for an invalid name.
        if (repository := Repository(source, None)).cached():
            return repository
    raise FileNotFoundError(
        f"{source!r} is no folder, though {path.parts[0]!r} exists here; correct the path, or "
        'pass revision="main" if it is a name on the hub'
    )
