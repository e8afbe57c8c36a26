"""Downloads from the Hugging Face hub, with its failures turned into one line each."""

import errno
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from huggingface_hub import (
    HfApi,
    errors,
    get_session,
    hf_hub_download,
    hf_hub_url,
    is_offline_mode,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm

from leadout.errors import HubUnavailableError, StartupError

T = TypeVar("T")

_PARALLEL_FILES = 8
# The hub's client retries a whole file by itself, but not a look-up or a part of a file.
_RETRY_SECONDS = (0.5, 2.0)
_RANGE_TIMEOUT_SECONDS = 30


class FileRange(NamedTuple):
    data: bytes
    file_size: int


class _DelayedProgressBar(tqdm):
    """A progress bar that appears only if a download is slow, and is cleared when it ends."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.update(delay=2, leave=False)
        super().__init__(*args, **options)


def snapshot(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """Download the top-level files that match `patterns`, and return the snapshot's folder in the cache.

    The folder is named for the commit. If the hub is out of reach, a cached snapshot is returned.
    """
    return _with_retries(lambda: _snapshot(repository, revision, patterns))


def list_files(repository: str, snapshot_folder: Path) -> list[str]:
    """The files of a snapshot's commit. If the hub is out of reach, they are those that are cached."""
    try:
        return _with_retries(lambda: _list_files(repository, snapshot_folder.name))
    except StartupError:
        cached = [str(path.relative_to(snapshot_folder)) for path in snapshot_folder.rglob("*.gguf")]
        if not cached:
            raise
        return cached


def cached_file(repository: str, commit: str, name: str) -> Path | None:
    path = try_to_load_from_cache(repository, name, revision=commit)
    return Path(path) if isinstance(path, str) else None


def fetch_files(repository: str, commit: str, names: Sequence[str]) -> list[Path | None]:
    """Download files into the cache. The result has None for each that the repository does not have."""

    def fetch(name: str) -> Path | None:
        with _translated_errors(repository, commit):
            try:
                return Path(
                    hf_hub_download(repository, name, revision=commit, tqdm_class=_DelayedProgressBar)
                )
            except errors.RemoteEntryNotFoundError:
                return None

    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        return list(threads.map(fetch, names))


def read_range(repository: str, commit: str, name: str, offset: int, length: int) -> FileRange:
    """Download up to `length` bytes of a file, from `offset` on."""
    return _with_retries(lambda: _read_range(repository, commit, name, offset, length))


def _with_retries(request: Callable[[], T]) -> T:
    """Make a request, and make it again after a pause while the hub is unavailable."""
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except HubUnavailableError:
            time.sleep(seconds)
    return request()


def _list_files(repository: str, commit: str) -> list[str]:
    with _translated_errors(repository, commit):
        return HfApi().list_repo_files(repository, revision=commit)


def _read_range(repository: str, commit: str, name: str, offset: int, length: int) -> FileRange:
    url = hf_hub_url(repository, name, revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + length - 1}"}
    options: dict[str, Any] = {
        "headers": headers,
        "follow_redirects": True,
        "timeout": _RANGE_TIMEOUT_SECONDS,
    }
    with _translated_errors(repository, commit), get_session().stream("GET", url, **options) as response:
        hf_raise_for_status(response)
        if "Content-Range" not in response.headers:
            raise StartupError(f"The hub will not send a part of {name}. Download it, and name the file.")
        return FileRange(response.read(), int(response.headers["Content-Range"].rpartition("/")[2]))


def _snapshot(repository: str, revision: str | None, patterns: list[str]) -> Path:
    with _translated_errors(repository, revision):
        try:
            folder = snapshot_download(
                repository,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns="*/*",
                tqdm_class=_DelayedProgressBar,
            )
        except errors.LocalEntryNotFoundError as error:
            # Another program may have cached fewer files than we ask for, yet all that we need.
            cached_config = try_to_load_from_cache(repository, "config.json", revision=revision)
            if isinstance(cached_config, str):
                return Path(cached_config).parent
            raise _unavailable(
                f"Unknown model {repository!r}: it is neither a folder nor cached, and the hub did not "
                f"supply it ({_first_line(error.__cause__ or error)})"
            ) from error
    return Path(folder)


@contextmanager
def _translated_errors(repository: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{repository} is gated. Ask for access at https://huggingface.co/{repository}, and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{repository} has no revision {revision!r}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"Unknown model {repository!r}: it is neither a folder nor on the hub. If it is private, set "
            "HF_TOKEN."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise StartupError(f"{repository} lacks a file: {error.response.url}") from error
    except Exception as error:  # the types of its HTTP client, and of its Xet client, change with the version
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        message = f"{repository} could not be downloaded: {_first_line(cause or error)}"
        if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES):
            raise StartupError(f"{message}. Set HF_HOME to a writable folder.") from error
        raise _unavailable(message) from error


def _unavailable(message: str) -> StartupError:
    """The error for a hub that did not answer. In offline mode, waiting would not help."""
    return StartupError(message) if is_offline_mode() else HubUnavailableError(message)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
