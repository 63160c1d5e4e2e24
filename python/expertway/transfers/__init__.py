"""Traffic other than tokens, on the same memory and links as an exchange."""

from expertway.transfers.collectives import Collectives, Session
from expertway.transfers.pipeline import Pipeline
from expertway.transfers.plan import Plan
from expertway.transfers.replicas import Replicas
from expertway.transfers.tables import Rows, Tables

__all__ = ["Collectives", "Pipeline", "Plan", "Replicas", "Rows", "Session", "Tables"]
