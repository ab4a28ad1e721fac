"""Exceptions that commands report without a traceback, and option validators that raise them."""


class InputError(Exception):
    """Invalid input or usage. The message names the cause and the fix; commands exit with status 2."""


class DecodingParityError(InputError):
    """GPU decoding changes the scores. It concerns every file, so it ends the run."""


class UnreadableError(InputError):
    """A file yields no usable image. `status` and `detail` are stored in the result columns of the same names."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


class StorageError(UnreadableError):
    """The storage backend failed, regardless of the file's content. `detail` names the location."""


class StorageOutageError(StorageError):
    """The store is unreachable or faulty, and the same command may succeed later. Commands exit with status 1.

    It derives from `InputError` only so that programs which catch that class also catch outages.
    """


def check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{option} cannot be '{value}'. Choose from: {', '.join(choices)}.")


def check_minimum(option: str, value: int | None, minimum: int) -> None:
    if value is not None and value < minimum:
        raise InputError(f"{option} cannot be {value}. The minimum is {minimum}.")


def check_rate(option: str, value: float) -> None:
    if not 0 < value < 1:
        raise InputError(f"{option} cannot be {value}. Pass a fraction above 0 and below 1, such as 0.01 for 1%.")
