"""Pretrained backbone weights, from the model hub or from a directory that the user names."""

import os
from pathlib import Path

from defectray import storage
from defectray.core.errors import InputError, StorageOutageError
from defectray.core.progress import log

DEFAULT_BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
MEMORY_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
# Commits of the hub's repositories, so that every machine trains from the same weights. Other backbones use `main`.
_REVISIONS = {
    DEFAULT_BACKBONE: "331fb803779522b685cf942e15f914fb6741c1eb",
    MEMORY_BACKBONE: "4610ca143709d58a633b6397a74412c2c3842454",
}
_DIRECTORY_VARIABLE = "DEFECTRAY_WEIGHTS"
_WEIGHTS_FILE = "model.safetensors"
_MAX_HUB_TIMEOUT_SECONDS = 300
_INVALID_REQUEST_STATUSES = (400, 401, 403, 404)  # the hub answers 401 for an unknown repository


def download_weights(out: storage.Location | None = None, *, backbone: str | None = None) -> list[str]:
    """Download the default backbones and `backbone` into the hub's cache, or into `out`. Return their locations."""
    backbones = dict.fromkeys([DEFAULT_BACKBONE, MEMORY_BACKBONE, backbone or DEFAULT_BACKBONE])
    cached_paths = [_fetch_from_hub(name) for name in backbones]
    if out is None:
        return cached_paths
    destinations = [_get_weights_location(storage.resolve_output(out), name) for name in backbones]
    for cached_path, destination in zip(cached_paths, destinations, strict=True):
        storage.write(destination, Path(cached_path).read_bytes())
    return destinations


def read_pretrained_weights(backbone: str, directory: storage.Location | None) -> bytes:
    directory = directory or os.environ.get(_DIRECTORY_VARIABLE)
    if not directory:
        return storage.read(_fetch_from_hub(backbone))
    location = _get_weights_location(storage.resolve(directory), backbone)
    if not storage.is_file(location):
        raise InputError(f"{location} does not exist. Run `defectray weights --backbone {backbone} --out {directory}`.")
    return storage.read(location)


def _get_weights_location(directory: str, backbone: str) -> str:
    return storage.join(directory, f"{backbone}.safetensors")


def _fetch_from_hub(backbone: str) -> str:
    """Return the local path of the weights. The hub is not contacted once they are cached."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    constants.HF_HUB_DISABLE_TELEMETRY = True  # timm imports the library, which then no longer reads the environment
    # The environment's timeouts override the client's arguments, and a very large one overflows the socket's.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_HUB_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_HUB_TIMEOUT_SECONDS)
    repository = f"timm/{backbone}"
    revision = _REVISIONS.get(backbone)
    try:
        cached_path = try_to_load_from_cache(repository, _WEIGHTS_FILE, revision=revision)
        if isinstance(cached_path, str):
            return cached_path
        log.info(f"Downloading {repository} from huggingface.co")
        return hf_hub_download(repository, _WEIGHTS_FILE, revision=revision)
    except Exception as error:  # the client also raises the exceptions of its HTTP library
        raise _build_download_error(repository, error) from error


def _build_download_error(repository: str, error: BaseException) -> InputError:
    """The client wraps every network error in one generic exception, so the message quotes the innermost cause."""
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    causes = [error]
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)
    response_errors = [cause for cause in causes if isinstance(cause, HfHubHTTPError)]
    root_cause = response_errors[-1] if response_errors else causes[-1]
    description = " ".join(f"{type(root_cause).__name__}: {root_cause}".split()).rstrip(".")
    message = f"Cannot fetch {repository} from huggingface.co: {description}."
    offline_fix = "run `defectray weights --out DIR` on a machine with network access and pass `--weights DIR`."
    is_refused = any(cause.response.status_code in _INVALID_REQUEST_STATUSES for cause in response_errors)
    if is_refused or isinstance(error, HFValidationError):
        return InputError(f"{message} Check the name, tag included, or {offline_fix}")
    return StorageOutageError("unavailable", f"{message} Try again, or {offline_fix}")
