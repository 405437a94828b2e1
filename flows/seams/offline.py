"""The variables that keep CrewAI and LiteLLM from sending data of their own accord."""

import os

_NO_EGRESS = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


def keep_crewai_offline() -> None:
    """Turn off what CrewAI would send of its own accord, unless the operator has turned it on."""
    for name, value in _NO_EGRESS.items():
        os.environ.setdefault(name, value)


def egress_turned_on() -> list[str]:
    """The variables by which the operator has turned on something that CrewAI sends."""
    spellings = {"true": ("true", "1"), "false": ("false", "0", "")}
    return [
        f"{name}={os.environ[name]}"
        for name, off in _NO_EGRESS.items()
        if os.environ.get(name, off).lower() not in spellings[off.lower()]
    ]
