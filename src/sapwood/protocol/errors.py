"""The errors that users are meant to read."""


class RequestError(ValueError):
    """A request that cannot be served as written. The message names the field and the fix."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        """So that it can come back from a user's process pool."""
        return type(self), (self.field, self.problem)


class StartupError(RuntimeError):
    """Sapwood cannot start. The message is one line that says why, and what to change."""


class WorkerError(RuntimeError):
    """The worker has stopped, or failed while it computed a request."""
