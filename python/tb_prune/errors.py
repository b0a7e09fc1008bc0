"""Each message names the thing, the cause and the remedy."""


class Error(Exception):
    """Any failure of tb-prune."""


class UsageError(Error, ValueError):
    """A setting or an array is invalid, or contradicts another."""


class ModelError(Error):
    """The model is missing, damaged or unsupported."""


class TextError(Error):
    """The calibration or evaluation text cannot be used."""


class OutputError(Error):
    """The output cannot be written."""


class DeviceError(Error):
    """The device is missing, too small, or failed."""


class NumericalError(Error, ArithmeticError):
    """The arithmetic broke down on these inputs."""
