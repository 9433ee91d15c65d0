"""What all the episodes of a run share: the user's code, and the encoders for its text."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rollgrad.config.data import DataConfig
from rollgrad.config.environment import EnvironmentConfig
from rollgrad.data.chat_template import TRIAL_TOOLS, ChatTemplate, Schema
from rollgrad.data.detokenizer import Detokenizer
from rollgrad.data.image_encoder import ImageEncoder, Size
from rollgrad.data.prompt_encoder import PromptEncoder
from rollgrad.data.template_options import TemplateOptions
from rollgrad.data.turn_format import TurnFormat
from rollgrad.environments.environment import Environment, tool_methods
from rollgrad.environments.observations import ObservationEncoder
from rollgrad.environments.tool_format import ToolFormat
from rollgrad.environments.tools import Tools

_FORMATS = 256  # that are kept, as each request of an agent may have its own tools


@dataclass(frozen=True)
class Toolset:
    """Some tools, and the encoders for prompts that show them."""

    tools: Tools
    format: ToolFormat | None  # None if there is no tool
    shown: TemplateOptions | None
    prompt_encoder: PromptEncoder
    image_encoder: ImageEncoder | None


class EpisodeSetup:
    def __init__(
        self,
        settings: EnvironmentConfig,
        environment: Environment | None,
        tools: Tools,
        template: ChatTemplate,
        data: DataConfig,
        processor: Any | None = None,
        image_sizes: Mapping[str, Size] | None = None,
    ) -> None:
        self.settings, self.environment, self.data = settings, environment, data
        # Its own tokenizer, since a fast one cannot change a setting while another thread is using it.
        self.template = template = ChatTemplate(copy.deepcopy(template.tokenizer), template.kwargs, template.started)
        self._processor, self._image_sizes = copy.deepcopy(processor), image_sizes or {}
        self.turn_format, self.detokenize = TurnFormat(template), Detokenizer(template.tokenizer)
        self.observation_encoder = ObservationEncoder(template, self.turn_format, self.detokenize)
        self._format_of = lru_cache(_FORMATS)(self._new_format)
        self.toolset = self._toolset(tools)  # of `environment.tools` alone
        self._by_class: dict[type, Toolset] = {}

    @property
    def shown_tools(self) -> TemplateOptions | None:
        return self.toolset.shown

    def with_methods(self, instance: Any) -> Toolset:
        """The toolset of an environment in TRL's form."""
        if (kind := type(instance)) not in self._by_class:
            methods = {name: getattr(instance, name) for name in tool_methods(kind)}
            where = f"environment ({kind.__name__})"
            self._by_class[kind] = self._toolset(self.toolset.tools.with_methods(methods, where))
        return self._by_class[kind]

    def tool_format(self, schemas: Sequence[Schema]) -> ToolFormat | None:
        """None if there is no tool."""
        return self._format_of(json.dumps(schemas)) if schemas else None

    @property
    def any_tool_format(self) -> ToolFormat:
        """For what does not depend on the tools."""
        return self._format_of(json.dumps(TRIAL_TOOLS))

    def _new_format(self, schemas: str) -> ToolFormat:
        return ToolFormat(self.template, self.turn_format, json.loads(schemas))

    def _toolset(self, tools: Tools) -> Toolset:
        tool_format = self.tool_format(tools.schemas)
        shown = TemplateOptions({}, tools.schemas, tool_format.native) if tool_format else None
        prompts = PromptEncoder(self.template, self.data, "environment: the prompt for", shown)
        images = None if self._processor is None else ImageEncoder(self._processor, prompts, self._image_sizes)
        return Toolset(tools, tool_format, shown, prompts, images)
