"""Values as JSON trees that keep their types.

Plain JSON stands for itself. Anything else is an object with the key "$", which names its form, and "v", which holds
its content. Classes are stored by name and never as code. A value that would not come back exactly is refused.
"""

from crewledger.receipts.codec.classes import (
    class_name,
    find_class,
    is_written_in_python,
    members,
    set_member,
    subclasses,
)
from crewledger.receipts.codec.decoding import decode
from crewledger.receipts.codec.encoding import Encoder, encode, encode_as_format_1, encode_payload, opaque
from crewledger.receipts.codec.forms import FORM, MAX_DEPTH, NEVER_STORED, Tree
from crewledger.receipts.codec.registered import is_registered, register_type
from crewledger.receipts.codec.text import canonical, digest, dumps, plain

__all__ = [
    "FORM",
    "MAX_DEPTH",
    "NEVER_STORED",
    "Encoder",
    "Tree",
    "canonical",
    "class_name",
    "decode",
    "digest",
    "dumps",
    "encode",
    "encode_as_format_1",
    "encode_payload",
    "find_class",
    "is_registered",
    "is_written_in_python",
    "members",
    "opaque",
    "plain",
    "register_type",
    "set_member",
    "subclasses",
]
