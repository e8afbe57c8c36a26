"""Reads and validates a config file, which is a Ray Serve config or its `args` alone."""

from leadout.config.serve_config import Config
from leadout.config.settings import RouterSettings, engine_settings, router_settings
from leadout.config.system import SystemConfig
from leadout.config.validation import Tree

__all__ = ["Config", "RouterSettings", "SystemConfig", "Tree", "engine_settings", "router_settings"]
