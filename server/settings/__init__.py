"""The server's settings. `fields.py` lists them; the flags, the variables and the help are made from that list."""

from crewledger.server.settings.fields import DEFAULT_STATE_DIR, PREFIX, BadSetting, GivenSettings, Settings

__all__ = ["DEFAULT_STATE_DIR", "PREFIX", "BadSetting", "GivenSettings", "Settings"]
