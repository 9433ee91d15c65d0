"""The typed configuration: its schema, its presets, and how files and overrides become one."""

from rollgrad.config.loading import RawConfig, parse_keywords, parse_override, read_config_file, resolve
from rollgrad.config.schema import Config

__all__ = ["Config", "RawConfig", "parse_keywords", "parse_override", "read_config_file", "resolve"]
