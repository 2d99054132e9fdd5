"""XML-RPC that carries any bytes and any size of number.

Text that XML would reject or alter travels as base64, and whole numbers beyond 32 bits as doubles. Base64 is read
back as text, decoded as UTF-8 with `surrogateescape`.
"""

import re
import xmlrpc.client
from typing import Any
from xml.parsers.expat import ExpatError

from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.text import from_bytes, printable, to_bytes

MAX_CALL_BYTES = 16 * 1024 * 1024
MAX_CALL_TAGS = 500_000
MAX_DEPTH = 16

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def _to_wire(value: Any) -> Any:
    if isinstance(value, str):
        return to_bytes(value) if _UNSAFE.search(value) else str(value)
    if isinstance(value, dict):
        return {key: _to_wire(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_wire(item) for item in value]
    if isinstance(value, int) and not xmlrpc.client.MININT <= value <= xmlrpc.client.MAXINT:
        return float(value)
    return value


def _from_wire(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise RaccoonError(f"the call is nested deeper than the limit of {MAX_DEPTH}", Fault.OVER_LIMIT)
    if isinstance(value, bytes):
        return from_bytes(value)
    if isinstance(value, dict):
        return {key: _from_wire(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_from_wire(item, depth + 1) for item in value]
    if isinstance(value, float) and abs(value) > xmlrpc.client.MAXINT and value.is_integer():
        return int(value)
    return value


def encode_call(method: str, parameters: tuple[object, ...]) -> bytes:
    return xmlrpc.client.dumps(tuple(_to_wire(parameters)), method, allow_none=True).encode()


def decode_call(body: bytes) -> tuple[str, list[Any]]:
    if body.count(b"<") > MAX_CALL_TAGS:
        raise RaccoonError(f"the call has more than the limit of {MAX_CALL_TAGS:,} XML tags", Fault.OVER_LIMIT)
    try:
        # Decoded first, so that no other encoding can hide a DOCTYPE.
        text = body.decode("utf-8-sig")
        if "<!DOCTYPE" in text or "\0" in text:
            raise ValueError("a DOCTYPE or a NUL is not allowed")
        parameters, method = xmlrpc.client.loads(text, use_builtin_types=True)
    except (ExpatError, xmlrpc.client.Error, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise RaccoonError(f"the body is not an XML-RPC call in UTF-8: {str(error)[:200]}", Fault.BAD_CALL) from None
    return method or "", _from_wire(parameters)


def encode_result(result: object) -> bytes:
    return xmlrpc.client.dumps((_to_wire(result),), methodresponse=True, allow_none=True).encode()


def encode_fault(error: RaccoonError) -> bytes:
    message = "\n".join(map(printable, str(error).split("\n")))
    return xmlrpc.client.dumps(xmlrpc.client.Fault(int(error.code), message)).encode()


def decode_result(body: bytes) -> Any:
    try:
        (result,), _ = xmlrpc.client.loads(body, use_builtin_types=True)
    except xmlrpc.client.Fault as fault:
        code = Fault(fault.faultCode) if fault.faultCode in list(Fault) else Fault.INTERNAL
        raise RaccoonError(fault.faultString, code) from None
    return _from_wire(result)
