"""The errors that a user is meant to read."""


class LeadoutError(Exception):
    """The base of leadout's errors. The message names the cause, and is shown without a traceback."""


class StartupError(LeadoutError):
    """A setting, a model or the machine keeps the system from starting."""


class HubUnavailableError(StartupError):
    """The model hub could not be reached, or a download was cut short. That may well pass."""


class InvalidRequestError(LeadoutError, ValueError):
    """One request cannot be served as it was asked. `param` is the field at fault.

    The message may quote the request, so the log has `cause` in its place, which is a fixed word.
    """

    cause = "invalid_value"

    def __init__(self, message: str, param: str | None = None, cause: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        if cause is not None:
            self.cause = cause


class UnknownModelError(InvalidRequestError):
    """A request names a model other than the one being served."""

    cause = "model_not_found"


class ContextLengthError(InvalidRequestError):
    """A prompt leaves no room for a reply in the model's context. Agents react by compacting theirs."""

    cause = "context_length_exceeded"


class BodyTooLargeError(InvalidRequestError):
    """A request's body is over the size limit."""

    cause = "body_too_large"


class OverloadedError(LeadoutError):
    """A valid request is rejected because the queue is full."""


class UnavailableError(LeadoutError):
    """A valid request cannot be served because no replica is working."""
