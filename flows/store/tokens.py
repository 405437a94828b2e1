"""Named tokens. Only a token's hash is stored, and it is looked up on every request, so a change applies at once."""

from __future__ import annotations

import hashlib
import json
import secrets
import time
from collections.abc import Iterable
from datetime import datetime

from crewledger.flows.model.errors import Conflict, InvalidRequest, UnknownId
from crewledger.flows.model.principal import ROLES, Principal, checked_name, current_actor
from crewledger.flows.model.request import checked_id
from crewledger.flows.model.views import moment
from crewledger.receipts import audit
from crewledger.receipts.db.database import Database, Row, Transaction, storable

#: Lets a secret scanner recognise a token.
PREFIX = "crl_"


class TokenView(Principal):
    created_at: datetime


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, name: str, roles: Iterable[str], crews: Iterable[str] = ()) -> str:
        """Return the new token, which cannot be read again. With no crews named, it reaches all."""
        name, actor, roles = checked_name(name), current_actor(), sorted(set(roles))
        if not roles or not set(roles) <= set(ROLES):
            raise InvalidRequest(f"a token needs one or more of the roles {', '.join(ROLES)}")
        crews = sorted({checked_id(crew, "a crew id") for crew in crews})
        token = PREFIX + secrets.token_hex(32)

        def write(transaction: Transaction) -> None:
            if not transaction.execute(
                "INSERT INTO tokens (name, token_hash, roles_json, crews_json, created_at) VALUES (?, ?, ?, ?, ?) "
                "ON CONFLICT (name) DO NOTHING",
                (name, _hash(token.encode()), json.dumps(roles), json.dumps(crews or None), time.time()),
            ).rowcount:
                raise Conflict(f"a token is already named {name!r}; revoke it first, or choose another name")
            audit.record(transaction, actor, "token_created", subject=name)

        self._database.write(write)
        return token

    def revoke(self, name: str) -> None:
        actor = current_actor()

        def write(transaction: Transaction) -> None:
            if not transaction.execute("DELETE FROM tokens WHERE name = ?", [storable(name)]).rowcount:
                raise UnknownId(f"no token is named {name[:300]!r}")
            audit.record(transaction, actor, "token_revoked", subject=name)

        self._database.write(write)

    def all(self) -> list[TokenView]:
        rows = self._database.read("SELECT * FROM tokens ORDER BY name")
        return [TokenView(**dict(_principal(row)), created_at=moment(row["created_at"])) for row in rows]

    def holder(self, token: bytes) -> Principal | None:
        rows = self._database.read("SELECT * FROM tokens WHERE token_hash = ?", [_hash(token)])
        return _principal(rows[0]) if rows else None


def _hash(token: bytes) -> str:
    # A token is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(token).hexdigest()


def _principal(row: Row) -> Principal:
    return Principal(name=row["name"], roles=json.loads(row["roles_json"]), crews=json.loads(row["crews_json"]))
