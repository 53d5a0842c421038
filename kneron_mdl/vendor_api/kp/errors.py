"""The interface's exception, and the translation of our errors into it."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from kneron_mdl.core.errors import DeadlineError, DeviceError, Error, FormatError, UnsupportedError
from kneron_mdl.vendor_api.kp.enums import NamedInt
from kneron_mdl.vendor_api.kp.return_codes import ApiReturnCode

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound=NamedInt)

_CODES = {
    DeadlineError: ApiReturnCode.KP_ERROR_USB_TIMEOUT_N7,
    DeviceError: ApiReturnCode.KP_ERROR_DEVICE_INCORRECT_RESPONSE_11,
    FormatError: ApiReturnCode.KP_ERROR_INVALID_MODEL_21,
    UnsupportedError: ApiReturnCode.KP_ERROR_UNSUPPORTED_DEVICE_44,
}


class ApiException(Error):
    """A call ended with a code other than success. `cause` is our addition: the reason in words."""

    def __init__(
        self,
        api_return_code: ApiReturnCode,
        function_name: str,
        result: Any = None,
        cause: str = "",
    ) -> None:
        super().__init__(api_return_code, function_name, result, cause)
        self.api_return_code = api_return_code
        self.function_name = function_name
        self.result = result
        self.cause = cause

    def __str__(self) -> str:
        # Scripts search this text for the code, so it starts as they know it.
        code = self.api_return_code
        text = (
            f"Error raised in function: {self.function_name}. "
            f"Error code: {code.value}. Description: {code!s}"
        )
        return f"{text} ({self.cause})" if self.cause else text


class ApiKPException(ApiException):
    """What every failing call raises."""


class Refusal(Error):
    """A failure with its return code, on the way to the call that will report it."""

    def __init__(self, code: ApiReturnCode, cause: str) -> None:
        super().__init__(cause)
        self.code = code


def api_call(function: Callable[P, T]) -> Callable[P, T]:
    """Report each of our errors as an `ApiKPException` of this function."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except ApiException:
            raise
        except Error as error:
            raise ApiKPException(_code(error), function.__name__, None, str(error)) from None

    return call


def _code(error: Error) -> ApiReturnCode:
    if isinstance(error, Refusal):
        return error.code
    codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
    return next(codes, ApiReturnCode.KP_ERROR_INVALID_PARAM_12)


def invalid(cause: str) -> Refusal:
    """The refusal of a wrong argument."""
    return Refusal(ApiReturnCode.KP_ERROR_INVALID_PARAM_12, cause)


def whole(value: Any, name: str) -> int:
    """`value` as an int, or a refusal."""
    try:
        return operator.index(value)
    except TypeError:
        raise invalid(f"{name} must be a whole number, not {value!r}") from None


def member(kind: type[E], value: Any) -> E:
    """`value` as a member of the enumeration, or a refusal."""
    try:
        return kind(value)
    except ValueError:
        raise invalid(f"{value!r} is not a kp.{kind.__name__}") from None


def instance(value: Any, kind: type[T]) -> T:
    """`value` if it is of this kind, or a refusal."""
    if not isinstance(value, kind):
        raise invalid(f"expected a {kind.__name__}, not a {type(value).__name__}")
    return value
