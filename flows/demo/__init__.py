"""A registry that needs no key and no network: a support crew that refunds an order, and a publishing Flow."""

from crewledger.flows.demo.publishing import Publishing
from crewledger.flows.demo.support import support_crew

registry = {"support": support_crew, "publish": Publishing}
