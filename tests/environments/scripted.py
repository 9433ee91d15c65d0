"""Episodes with a script in the place of the model."""

from contextlib import closing

from rollgrad.config.data import DataConfig
from rollgrad.config.environment import EnvironmentConfig
from rollgrad.data import encode_prompts, read_rows
from rollgrad.data.chat_template import ChatTemplate
from rollgrad.environments.agents.agent import Agent
from rollgrad.environments.environment import Environment
from rollgrad.environments.setup import EpisodeSetup
from rollgrad.environments.tools import Tools
from rollgrad.environments.transcript import EpisodeLimits
from rollgrad.parallel import Mesh
from rollgrad.records import Trajectory
from rollgrad.rollouts.client import answering, run_turns
from rollgrad.rollouts.episodes import EpisodeRunner


class Stage:
    """One row, and an environment's settings."""

    def __init__(self, tokenizer, row, data=None, started=None, eos_ids=None, **settings):
        config, data = EnvironmentConfig(**settings), DataConfig(**data or {})
        template = ChatTemplate(tokenizer, data.chat_template_kwargs, started)
        self.setup = EpisodeSetup(config, config.function and Environment(config), Tools(config.tools), template, data)
        rows, shown = read_rows([row], data, "data.train"), self.setup.shown_tools
        (self.prompt,) = encode_prompts(
            rows, tokenizer, data, "data.train", max_prompt_tokens=None, template=template, tools=shown
        )
        self.agent, self.requests = config.agent and Agent(config), []
        self.tokenizer, self.eos_ids = tokenizer, frozenset(eos_ids or [tokenizer.eos_token_id])

    def play(self, *replies):
        """The trajectory of a model that would write each of these, if it were not stopped."""
        (trajectory,) = self.branches(*replies)
        return trajectory

    def branches(self, *replies, max_tokens=100_000, context=None, size=1, script=None):
        script, stops, decode = script or iter(replies), {*self.eos_ids, *self.prompt.stops}, self.tokenizer.decode

        def generate(request):
            ids = self.tokenizer.encode(next(script))
            ids = tuple(ids[: next((n + 1 for n, token in enumerate(ids) if token in stops), None)])
            self.requests.append(request)
            ids, finish = ids[: request.max_tokens], "length" if len(ids) > request.max_tokens else "stop"
            return [Trajectory(0, request.prompt_ids, ids, finish=finish, sampler_logprobs=(0.0,) * len(ids))]

        limits = EpisodeLimits(max_tokens, context, self.eos_ids)
        with closing(EpisodeRunner(self.setup, self.agent)) as runner:
            turns = runner.run(
                {0: self.prompt}, size, limits, (0,), 0, lambda ids: decode([n for n in ids if n not in stops])
            )
            return run_turns(turns, answering(generate), Mesh())
