"""The operator's file: a Ray Serve config, or its `args` alone. Read, validated and completed here."""

from leadout.config.settings import RouterSettings, engine_settings, router_settings
from leadout.config.tree import Config
from leadout.config.validation import Tree

__all__ = ["Config", "RouterSettings", "Tree", "engine_settings", "router_settings"]
