"""All that training needs beside the agent: one episode, and its reward."""

import random
import re

from agent import answer
from openai import OpenAI


def play(base_url: str, api_key: str, prompt: str, tool: str, item: str, seed: int) -> float:
    # The numbers are new for each group, so only the right call can find them.
    price, stock = random.Random(seed).sample(range(13, 100), 2)
    database = {("price", item): price, ("stock", item): stock}
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        said = answer(client, prompt, database)
    return float(re.findall(r"\d+", said) == [str(database[tool, item])])
