"""The HTTP routes. Each file here is one group, and is served because it has `routes`."""

import importlib
import pkgutil

from crewledger.server.http.routing import Route


def all_routes() -> list[Route]:
    groups = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return [route for group in groups for route in group.routes]
