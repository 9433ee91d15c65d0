"""An OpenEnv server on loopback, for a quiz of three rounds: python server.py [PORT]"""

import random
import re
import sys
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

ROUNDS = 3


class Reply(Action):
    text: str


class Question(Observation):
    text: str


class Quiz(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Question:
        self._random, self._state = random.Random(seed), State(episode_id=episode_id)
        return self._ask(reward=None)

    def step(self, action: Reply, timeout_s: float | None = None, **kwargs: Any) -> Question:
        self._state.step_count += 1
        return self._ask(reward=(re.findall(r"\d+", action.text) == [str(min(self._numbers))]) / ROUNDS)

    @property
    def state(self) -> State:
        return self._state

    def _ask(self, reward: float | None) -> Question:
        self._numbers = self._random.sample(range(10, 100), 2)
        text = "Which is smaller, {} or {}? Answer with that number alone.".format(*self._numbers)
        return Question(text=text, reward=reward, done=self._state.step_count == ROUNDS)


if __name__ == "__main__":
    app = create_fastapi_app(Quiz, Reply, Question, max_concurrent_envs=32)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8765, log_level="warning")
