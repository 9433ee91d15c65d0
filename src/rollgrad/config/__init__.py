"""The typed configuration: its schema, its presets, and how files and overrides become one."""

from rollgrad.config.loading import Layer, file_layer, keyword_layer, override_layer, resolve
from rollgrad.config.schema import Config

__all__ = ["Config", "Layer", "file_layer", "keyword_layer", "override_layer", "resolve"]
