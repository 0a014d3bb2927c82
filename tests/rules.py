"""A new run's plan from facts alone, with no files."""

from simclr.config.compose import compose_request
from simclr.config.schema import Config
from simclr.config.settings import flatten, unflatten
from simclr.plan.facts import Facts
from simclr.plan.pretraining import rules_for
from simclr.plan.resolve import RunPlan


def planned(*overrides, rules=None, **facts):
    request = compose_request(overrides)
    config = unflatten(request.settings, Config)
    known = Facts(stated=frozenset(request.stated), **facts)
    return flatten(RunPlan(config).derive(rules or rules_for(config), known).config)
