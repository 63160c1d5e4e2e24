"""Evens out the ranks' loads by giving busy experts several replicas: count, plan, and dispatch with `expert_map`."""

from expertway.balance.counting import global_loads
from expertway.balance.planning import Plan, plan, plan_replicas

__all__ = ["Plan", "global_loads", "plan", "plan_replicas"]
