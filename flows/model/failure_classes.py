"""The kinds of failure that end a job, and which error types belong to each."""

from __future__ import annotations

from typing import Literal

FailureClass = Literal[
    "invalid_input",
    "permission_denied",
    "rejected",
    "transient",
    "permanent",
    "unacceptable_content",
    "incompatible_state",
]

#: A resume can help with these: after a while, after a grant or a larger budget, or once the cause is fixed.
RESUMABLE: frozenset[FailureClass] = frozenset({"transient", "permission_denied", "incompatible_state"})

# Our own error types, and exception classes by name, so that no provider's package has to be imported.
_NAMES: dict[FailureClass, str] = {
    "invalid_input": "InvalidRequest PayloadConflict LLMContextLengthExceededError ContextWindowExceededError",
    "permission_denied": """
        ToolNotAllowed BudgetExceeded UnpricedModel PermissionError MissingAPIKeyError MCPAuthenticationError
        SMTPAuthenticationError LLMCallBlockedError HookAborted
        """,
    "rejected": "Rejected ApprovalExpired",
    "transient": """
        Interrupted TimeoutError ConnectionError APIConnectionError TimeoutException NetworkError RemoteProtocolError
        ClientConnectionError Timeout EndpointConnectionError ThrottlingException SMTPServerDisconnected gaierror
        EmptyLLMResponseError StoreError ServiceRequestError ServiceResponseError IncompleteReadError ProtocolError
        ClientPayloadError ChunkedEncodingError
        """,
    "unacceptable_content": """
        ContentFilterFinishReasonError ContentPolicyViolationError ConverterError OutputParserError
        """,
    "incompatible_state": """
        ReplayDrift RepeatedEffect OutcomeUncertain UnstorableValue IncompatibleStore UnsupportedCrewAI
        Restored UnsharedFolder EffectUndone
        """,
}
CLASS_OF_TYPE = {name: failure_class for failure_class, names in _NAMES.items() for name in names.split()}
