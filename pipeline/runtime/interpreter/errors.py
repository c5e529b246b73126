"""What the interpreter raises."""

from pipeline.errors import PipelineError


class InterpreterError(PipelineError):
    """A kernel did what is undefined on a GPU, or holds an op that Triton would reject."""


class DeviceAssertionError(InterpreterError, IndexError, RuntimeError):
    """A `tt.assert` failed. Eager raises one or the other built-in error for a bad index."""


class Fault(Exception):
    """Raised inside an op. The block that runs the op turns it into a located `error`."""

    def __init__(self, message: str, error: type[InterpreterError] = InterpreterError) -> None:
        super().__init__(message)
        self.error = error

    def at(self, place: str) -> InterpreterError:
        return self.error(f"{place}: {self}")
