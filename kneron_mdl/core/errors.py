"""Every error that the package raises. A subclass exists where a caller would react differently."""


class Error(Exception):
    """The base of all our errors."""


class FormatError(Error):
    """A file or a message is damaged, or is not what it was taken for."""


class UnsupportedError(Error):
    """The input is sound, but needs something that is unknown or not installed."""


class InputError(Error):
    """An argument is wrong: a shape, a type, a name, a path or an option."""


class StateError(Error):
    """The call is not allowed now, for instance on a closed session."""


class DeviceError(Error):
    """A board or an NPU failed, or could not be reached."""


class DeadlineError(Error):
    """The work did not end in the time allowed."""


class CancelledError(Error):
    """The request was withdrawn before it ended."""
