"""Connect to an existing Ray cluster, or start an embedded one on loopback."""

import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import FrameType

from defectray import storage
from defectray.core.errors import InputError
from defectray.distributed import ray_compat

_EMBEDDED_ADDRESS = "local"
_LOOPBACK_INTERFACE = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
_EMBEDDED_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds Ray to loopback, on Linux too
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_worker_niceness": "0",  # at Ray's default, any other busy process starves the workers
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
}
_LOG_LEVEL_VARIABLE = "RAY_BACKEND_LOG_LEVEL"
_STDERR_DESCRIPTOR = 2

type _SignalHandler = Callable[[int, FrameType | None], object] | int | None  # None if native code installed it


@contextmanager
def ray_session() -> Iterator[None]:
    """Use the caller's Ray if it is initialized, else the cluster at RAY_ADDRESS, else an embedded cluster.

    An InputError raised on a worker is re-raised without Ray's wrapper.
    """
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(_initialize_ray(_get_address()))
        try:
            yield
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise error.cause from None
            raise


def is_ray_initialized() -> bool:
    """Does not import Ray, which takes a second."""
    return "ray" in sys.modules and bool(import_module("ray").is_initialized())


def would_start_embedded_ray() -> bool:
    return not is_ray_initialized() and _get_address() == _EMBEDDED_ADDRESS


def require_shared_location(location: str) -> None:
    """Raise if this worker cannot see `location`, which exists on the driver. Prevents writes to a node-local disk."""
    if not storage.is_s3(location) and not os.path.exists(location):
        raise InputError(
            f"A worker node cannot see {location}. On a cluster, use s3:// or a file system that all nodes mount."
        )


def _get_address() -> str:
    return os.environ.get("RAY_ADDRESS") or _EMBEDDED_ADDRESS


@contextmanager
def _initialize_ray(address: str) -> Iterator[None]:
    import ray

    if "://" in address:
        raise InputError(f"RAY_ADDRESS is the URL {address}. Use `ray job submit` with it, or unset it.")
    with ExitStack() as stack:
        if address == _EMBEDDED_ADDRESS:
            stack.enter_context(_override_environment(_EMBEDDED_ENVIRONMENT))
            stack.enter_context(ray_compat.isolate_embedded_ray())
        # Ray Data's internal actors make Ray Core log a harmless error on every run.
        requested_log_level = os.environ.get(_LOG_LEVEL_VARIABLE)
        stack.enter_context(_override_environment({_LOG_LEVEL_VARIABLE: requested_log_level or "fatal"}))
        after_shutdown = stack.enter_context(ExitStack())
        original_handler = signal.getsignal(signal.SIGTERM)
        after_shutdown.callback(_set_sigterm_handler, original_handler)
        stack.callback(ray.shutdown)
        try:
            with _suppress_stderr():  # Ray Core prints the log level at start-up
                context = ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            if address == _EMBEDDED_ADDRESS:
                raise
            raise InputError(f"Cannot join Ray at {address}: {error} Check RAY_ADDRESS, or unset it.") from None
        if address == _EMBEDDED_ADDRESS and not requested_log_level:
            after_shutdown.callback(_remove_session_directory, Path(context.address_info["session_dir"]))
        # `ray.init` installs a native handler that prints a stack dump, as for a crash.
        exit_handler = partial(_exit_on_signal, after_shutdown)
        _set_sigterm_handler(exit_handler if original_handler == signal.SIG_DFL else original_handler)
        yield


def _set_sigterm_handler(handler: _SignalHandler) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _exit_on_signal(after_shutdown: ExitStack, signal_number: int, frame: FrameType | None) -> None:
    """Unwind the stack, so that Ray shuts down. The exit status follows the shell's convention."""
    exit_status = 128 + signal_number
    after_shutdown.callback(sys.exit, exit_status)  # a blocked `ray.get` replaces the status with 1
    sys.exit(exit_status)


def _remove_session_directory(directory: Path) -> None:
    """Ray never deletes a session's logs, sockets and spilled objects."""
    latest_link = directory.with_name("session_latest")
    with suppress(OSError):  # the link is shared with other sessions, and Windows may not have one
        if latest_link.samefile(directory):
            latest_link.unlink()
    shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set `variables`. On exit, restore the whole environment, since `ray.init` also sets variables."""
    original = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect the file descriptor, because native code does not write through `sys.stderr`."""
    # A service may have no descriptor 2, and on a Windows console `sys.stderr` cannot write to a redirected one.
    if sys.stderr is None or sys.platform == "win32":
        yield
        return
    with open(os.dup(_STDERR_DESCRIPTOR), "wb") as original, open(os.devnull, "wb") as null_device:
        os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(original.fileno(), _STDERR_DESCRIPTOR)
