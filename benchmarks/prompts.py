"""Prompts of exact lengths. They are prose, because the cost of top-p depends on how sure the model is."""

import random
from typing import Any

SENTENCES = (
    "The ferry left the harbour an hour late because fog had settled over the northern channel.",
    "Nobody in the village could remember who had first planted the walnut trees behind the mill.",
    "A good map leaves out almost everything, and its maker must decide what a traveller will need.",
    "When the river froze, traders crossed it with sledges full of salt, wool and dried fish.",
    "She kept her notes in a tin box, sorted by the season in which each bird had been seen.",
    "Bread rises slowly in a cold kitchen, but many bakers say that the flavour is worth the wait.",
    "The engineers measured the bridge twice and found that it grew four centimetres every summer.",
    "His grandfather repaired clocks and believed that most of them only needed to be cleaned.",
    "After the storm the children searched the beach for rope, glass and pieces of painted wood.",
    "The council argued for months about whether the old station should become a library or a market.",
    "Bees find their way home by the angle of the sun, even when clouds hide it from us.",
    "A letter from the capital took nine days to arrive, so the news was always a little stale.",
    "To find the area of the field, the surveyor divided it into triangles and added them up.",
    "The orchestra rehearsed in a barn that winter, wearing gloves with the fingers cut off.",
    "Copper turns green in wet air, and the thin crust then protects the metal underneath.",
    "Few visitors climb the eastern path, although it offers the only clear view of the lake.",
    "The doctor asked what had changed since spring, and he had to think before he answered.",
    "Prices fell once the canal opened, which pleased the towns and ruined several carters.",
    "An apprentice spent the first year sharpening tools and was rarely allowed to use them.",
    "From the roof of the observatory you could count the lamps of three different valleys.",
    "The recipe called for quinces, but pears would do if they were picked while still hard.",
    "Each evening the keeper wrote down the wind, the tide and the name of every passing ship.",
    "Languages borrow words most readily for food, for trade and for things that are new.",
    "The experiment failed on Tuesday for a reason that seemed obvious by the end of the week.",
    "Goats had eaten the hedge so thoroughly that the neighbours could finally see each other.",
    "Her first novel was rejected eleven times before a small press agreed to print it.",
    "Deep in the cave the temperature never changes, whatever the weather may be outside.",
    "They mended the sail by lantern light and hoped that the stitches would last until morning.",
    "A teacher once told me that a hard question is usually two easy ones tangled together.",
    "By autumn the road was finished, and the first bus arrived with only one passenger.",
)


def write_prompts(tokenizer: Any, lengths: tuple[int, ...]) -> tuple[str, ...]:
    """One prompt for each length: the sentences in an order of its own, cut after that many tokens."""
    prompts = []
    for seed, length in enumerate(lengths):
        text = " ".join(random.Random(seed).sample(SENTENCES, len(SENTENCES)) * (1 + length // len(SENTENCES)))
        ids = tokenizer.encode(text, add_special_tokens=False)[: length - tokenizer.num_special_tokens_to_add()]
        prompts.append(tokenizer.decode(ids))
        if (actual := len(tokenizer.encode(prompts[-1]))) != length:
            raise ValueError(f"A prompt cut to {length} tokens encodes to {actual}. Use another --model.")
    return tuple(prompts)
