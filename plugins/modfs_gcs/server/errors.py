"""Refusals, with the statuses and reasons that the service gives them."""

from collections.abc import Mapping

_REASONS = {
    304: "notModified",
    400: "invalid",
    404: "notFound",
    405: "methodNotAllowed",
    409: "conflict",
    412: "conditionNotMet",
    413: "uploadTooLarge",
    416: "requestedRangeNotSatisfiable",
    499: "clientClosedRequest",
    500: "internalError",
}


class ApiError(Exception):
    """Raised by any layer to answer the request with an error."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.reason = _REASONS.get(status, "badRequest")
        self.headers = headers or {}
