"""The routers of a mixture of experts: recording their choices, replaying them, and their load-balancing loss."""

from rollgrad.models.routing.routers import Routers

__all__ = ["Routers"]
