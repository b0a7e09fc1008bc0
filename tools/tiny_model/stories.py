"""Short stories from a seeded grammar: the text that the built-in model learns.

A story refers back to its own people, things and numbers, so a model must use attention and some arithmetic to
predict it, and has something to lose when it is pruned.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

WOMEN = "Ada Bea Cleo Dara Edith Faye Greta Hana Ines Jude Kira Lena Mira Nell Opal Pia".split()
MEN = "Abel Boris Cyril Dev Emil Finn Gus Hugo Ivo Jon Kit Leo Milo Ned Otto Piet".split()
NUMBERS = (
    "no one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen"
).split()
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
COLOURS = "red green blue yellow grey white black brown".split()
# A trade: where it is plied, with what, and what it makes.
TRADES = {
    "baker": ("bakery", "flour", "loaves"),
    "potter": ("kiln", "clay", "bowls"),
    "smith": ("forge", "iron", "nails"),
    "weaver": ("loom", "wool", "blankets"),
    "cobbler": ("workshop", "leather", "boots"),
    "joiner": ("bench", "oak", "chairs"),
    "printer": ("press", "ink", "books"),
    "chandler": ("shed", "wax", "candles"),
    "cook": ("kitchen", "butter", "pies"),
    "glazier": ("furnace", "sand", "bottles"),
    "tailor": ("table", "linen", "shirts"),
    "gardener": ("garden", "seed", "roses"),
}
# An animal: what it eats, and the noise that it makes.
ANIMALS = {
    "cat": ("fish", "purred"),
    "dog": ("bones", "barked"),
    "goat": ("hay", "bleated"),
    "hen": ("corn", "clucked"),
    "horse": ("oats", "neighed"),
    "duck": ("weeds", "quacked"),
    "pig": ("turnips", "grunted"),
    "owl": ("mice", "hooted"),
}
# The weather, and what one does about it.
WEATHER = {
    "it rained": "took a coat",
    "it snowed": "lit the stove",
    "the sun shone": "opened the door",
    "the wind blew": "barred the shutters",
    "fog came down": "carried a lamp",
    "it froze": "wore gloves",
}
PLACES = "market harbour bridge mill well orchard tower square".split()


@dataclass
class Person:
    name: str
    pronoun: str
    trade: str
    animal: str
    colour: str
    stock: int

    def goods(self, count: int) -> str:
        return f"{NUMBERS[count]} {TRADES[self.trade][2]}"


class Story:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.day = rng.randrange(len(DAYS))
        self.people = [
            Person(name, "she" if name in WOMEN else "he", trade, animal, rng.choice(COLOURS), rng.randint(2, 9))
            for name, trade, animal in zip(
                rng.sample(WOMEN + MEN, 2), rng.sample(list(TRADES), 2), rng.sample(list(ANIMALS), 2), strict=True
            )
        ]

    def tell(self) -> str:
        scenes: list[Callable[[Person, Person], str]] = [self.work, self.sell, self.feed, self.morning, self.meet]
        lines = [f"It was {DAYS[self.day]}.", *map(self.introduce, self.people)]
        for _ in range(self.rng.randint(4, 8)):
            lines.append(self.rng.choice(scenes)(*self.rng.sample(self.people, 2)))
        return " ".join(lines)

    def introduce(self, who: Person) -> str:
        return f"{who.name} the {who.trade} had a {who.colour} {who.animal} and {who.goods(who.stock)}."

    def work(self, who: Person, other: Person) -> str:
        if who.stock > 9:
            return self.sell(who, other)
        place, material, _ = TRADES[who.trade]
        made, before = self.rng.randint(2, 9), who.stock
        who.stock += made
        return (
            f"{who.name} took {material} to the {place}, where {who.pronoun} added {who.goods(made)} to "
            f"{NUMBERS[before]} and so had {NUMBERS[who.stock]}."
        )

    def sell(self, who: Person, other: Person) -> str:
        if who.stock < 4:
            return self.work(who, other)
        sold, before = self.rng.randint(2, min(9, who.stock - 2)), who.stock
        who.stock -= sold
        return (
            f"Of {who.goods(before)} {who.name} sold {NUMBERS[sold]} to {other.name}, and "
            f"{who.pronoun} kept {NUMBERS[who.stock]}."
        )

    def feed(self, who: Person, _: Person) -> str:
        food, noise = ANIMALS[who.animal]
        return f"{who.name} gave {food} to the {who.colour} {who.animal}, and it {noise}."

    def morning(self, who: Person, _: Person) -> str:
        self.day = (self.day + 1) % len(DAYS)
        weather, remedy = self.rng.choice(list(WEATHER.items()))
        return f"The next day, {DAYS[self.day]}, {weather}, so the {who.trade} {remedy}."

    def meet(self, who: Person, other: Person) -> str:
        place = self.rng.choice(PLACES)
        return (
            f'At the {place} {who.name} met the {other.trade}. "How is your {other.animal}?" {who.pronoun} asked. '
            f'"It wants {ANIMALS[other.animal][0]}," said {other.name}, and they left the {place}.'
        )


def stories(seed: int, count: int) -> list[str]:
    rng = random.Random(seed)
    return [Story(rng).tell() for _ in range(count)]
