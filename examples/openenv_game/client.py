"""Plays one episode on an OpenEnv server whose actions and observations have a field `text`."""

from openenv.core import GenericEnvClient


class Session:
    def __init__(self, url: str) -> None:
        self.client = GenericEnvClient(base_url=url).sync()

    def reset(self, seed: int) -> str:
        """The server makes the problem, and its first observation is the prompt."""
        return self.client.connect().reset(seed=seed).observation["text"]

    def step(self, reply: str) -> tuple[str, float | None, bool]:
        result = self.client.step({"text": reply})
        return result.observation["text"], result.reward, result.done

    def close(self) -> None:
        self.client.close()
