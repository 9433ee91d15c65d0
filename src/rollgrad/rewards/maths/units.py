"""The units that an answer may carry, and the conversions between them."""

import re
from fractions import Fraction

# Each dimension's units: their spellings, and their size.
_SIZES = {
    "length": {
        "mm millimeter millimetre": "0.001",
        "cm centimeter centimetre": "0.01",
        "m meter metre": "1",
        "km kilometer kilometre": "1000",
        "in inch inches": "0.0254",
        "ft foot feet": "0.3048",
        "yd yard": "0.9144",
        "mi mile": "1609.344",
    },
    "time": {
        "ms millisecond": "0.001",
        "s sec second": "1",
        "min minute": "60",
        "h hr hour": "3600",
        "day": "86400",
        "week": "604800",
    },
    "calendar": {"month": "1", "yr year": "12"},
    "mass": {
        "mg milligram": "0.001",
        "g gram": "1",
        "kg kilogram": "1000",
        "oz ounce": "28.349523125",
        "lb pound": "453.59237",
    },
    "volume": {"ml milliliter millilitre": "0.001", "l liter litre": "1", "gal gallon": "3.785411784"},
    "money": {"cent": "0.01", "dollar usd": "1"},
    "degree": {"° deg degree": "1"},
    "radian": {"rad radian": "1"},
    "celsius": {"c celsius": "1"},
    "fahrenheit": {"f fahrenheit": "1"},
    "am": {"am": "1"},
    "pm": {"pm": "1"},
}
_UNITS = {
    spelling + plural: (dimension, Fraction(size))
    for dimension, sizes in _SIZES.items()
    for spellings, size in sizes.items()
    for spelling in spellings.split()
    for plural in (("", "s") if len(spelling) > 1 else ("",))
}
_ABBREVIATIONS = {"mph": "mi / h", "kph": "km / h", "cc": "cm ^3"}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWERS_AFTER = {"squared": 2, "cubed": 3} | {f"^{power}": power for power in (-3, -2, -1, 2, 3)}

SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}  # powers of ten


def is_unit(word: str) -> bool:
    return word.lower() in _UNITS or word.lower() in _ABBREVIATIONS or word in ("st", "nd", "rd", "th", "sq")


def conversion(unit: str, target: str) -> Fraction | None:
    """What a number of `unit` is multiplied by to give a number of `target`. None if they measure different things."""
    if not unit or not target:
        return Fraction(1)
    (dimensions, size), (target_dimensions, target_size) = _measure(unit), _measure(target)
    if dimensions and target_dimensions:
        return size / target_size if dimensions == target_dimensions else None
    # Things that are counted: "red apples" are "apples", and "oranges" are not.
    stems, target_stems = ({word.removesuffix("s") for word in re.findall(r"\w+", u.lower())} for u in (unit, target))
    return Fraction(1) if stems & target_stems or stems & {"unit"} or target_stems & {"unit"} else None


def _measure(unit: str) -> tuple[dict[str, int], Fraction]:
    """The power of each dimension, and the size."""
    words = " ".join(_ABBREVIATIONS.get(word, word) for word in unit.lower().split()).split()
    dimensions: dict[str, int] = {}
    size, sign = Fraction(1), 1
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        if word in ("/", "per", "a", "an"):
            sign = -1
        elif word in _UNITS:
            power = sign * _POWERS.get(before, _POWERS_AFTER.get(after, 1))
            dimension, factor = _UNITS[word]
            dimensions[dimension] = dimensions.get(dimension, 0) + power
            size *= factor**power
    return dimensions, size
