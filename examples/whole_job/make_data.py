"""Writes the data of this example into data/ beside it: two tasks, each with demonstrations and held-out rows."""

import json
import random
from pathlib import Path
from typing import Any

NAMES = "Ada Boris Chen Dara Emil Farah Goran Hana Ivo Jun Kofi Lena Mateo Nia Omar Priya".split()  # noqa: SIM905
CITIES = "Oslo Lima Cairo Tokyo Paris Quito Perth Delhi Rome Accra Dublin Boston".split()  # noqa: SIM905
MOVES = [
    "{name} moved from {old} to {new}.",
    "{name} now lives in {new}, after years in {old}.",
    "{name} left {old} and settled in {new}.",
    "{name} came to {new} from {old}.",
]


def numbers(chance: random.Random) -> tuple[str, str]:
    values = chance.sample(range(10, 100), 4)
    return f"Which is the largest: {', '.join(map(str, values))}?", str(max(values))


def cities(chance: random.Random) -> tuple[str, str]:
    (old, new), name = chance.sample(CITIES, 2), chance.choice(NAMES)
    return f"{chance.choice(MOVES).format(name=name, old=old, new=new)} Which city did {name} leave?", old


def write(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def main() -> None:
    (folder := Path(__file__).parent / "data").mkdir(exist_ok=True)
    for task in (numbers, cities):
        chance = random.Random(0)
        pairs = dict(task(chance) for _ in range(1000))  # by question, so that none is in two splits
        rows = [{"prompt": prompt, "answer": answer} for prompt, answer in pairs.items()]
        shown = [row | {"completion": f"Answer: {row['answer']}"} for row in rows[:8]]
        for split, part in {"demos": shown, "test": rows[8:56], "train": rows[56:]}.items():
            write(folder / f"{task.__name__}-{split}.jsonl", part)


if __name__ == "__main__":
    main()
