"""The errors that a user is meant to read."""


class LeadoutError(Exception):
    """The base of leadout's errors. The message names the cause, and is shown without a traceback."""


class StartupError(LeadoutError):
    """A setting, a model or the machine keeps the system from starting."""


class InvalidRequestError(LeadoutError, ValueError):
    """One request cannot be served as it was asked. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class UnknownModelError(InvalidRequestError):
    """A request names a model other than the one being served."""


class ContextLengthError(InvalidRequestError):
    """A prompt leaves no room for a reply in the model's context. Agents react by compacting theirs."""


class BodyTooLargeError(InvalidRequestError):
    """A request's body is over the size limit."""


class OverloadedError(LeadoutError):
    """A valid request is rejected because the queue is full."""


class UnavailableError(LeadoutError):
    """A valid request cannot be served because no replica is working."""
