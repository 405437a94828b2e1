"""Everything that patches CrewAI or uses a private name of it. Each file under the three tiers is one seam.

Outside a job they change no result. `catalog` lists them, and `installer` decides what happens to one that does not
fit. Importing this package does not import CrewAI.
"""

from crewledger.flows.seams.installer import collector_paused, install, require_feature, turned_off
from crewledger.flows.seams.offline import egress_turned_on, keep_crewai_offline

__all__ = ["collector_paused", "egress_turned_on", "install", "keep_crewai_offline", "require_feature", "turned_off"]
