"""The errors that the compiler raises."""


class PipelineError(Exception):
    """Base class of every error below."""


class UnsupportedError(PipelineError):
    """The input is valid, but the compiler cannot do what was asked of it."""


class InvalidIRError(PipelineError):
    """IR does not parse or verify, or does not meet a pass's requirements."""


class InternalError(PipelineError):
    """A bug in the compiler."""
