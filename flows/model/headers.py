"""What `Client` and the server agree on, beyond the gateway's contract."""

#: As an Idempotency-Key, this leaves the action id as the only key, as it is in `Runtime` and on the command line.
ACTION_ID_AS_KEY = "crewledger-action-id"
#: Names the class of a refusal, so that `Client` raises the same one.
ERROR_HEADER = "Crewledger-Error"
