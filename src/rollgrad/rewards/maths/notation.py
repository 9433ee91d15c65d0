"""Rewrites the many spellings of a formula (LaTeX, Unicode, ASCII) into one, and splits it into tokens."""

import re
import unicodedata
from collections.abc import Iterator

from rollgrad.rewards.maths.units import is_unit

MAX_CHARACTERS = 4000  # of an answer. A longer one is compared as it is written
WORD = "`"  # in front of letters that are a word, and not a product of variables
TRIGONOMETRIC = frozenset({"sin", "cos", "tan", "cot", "sec", "csc"})
FUNCTIONS = TRIGONOMETRIC | {"arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "exp", "ln", "log", "lg"}
FUNCTIONS |= {"abs", "floor", "ceil", "gcd", "lcm", "max", "min"}

_CHARACTERS = {
    **dict.fromkeys("\u2212\u2013\u2012\u2010\u2011", "-"),
    **dict.fromkeys("\u00d7\u00b7\u22c5\u2217", "*"),
    **dict.fromkeys("\u00f7\u2044", "/"),
    **dict.fromkeys('€£¥₹\u200b`"“”', ""),
    **{"√": r"\sqrt ", "∛": r"\sqrt[3]", "∞": r"\infty ", "∅": r"\{\}", "\u211d": r"\mathbb{R}", "º": "°"},
    **{"\u222a": r"\cup ", "∩": r"\cap ", "⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil "},
    **{"⟨": "(", "⟩": ")", "⩽": "≤", "⩾": "≥", "¢": " cents", "\u2236": ":"},
    **{"、": ",", "。": ".", "或": " or ", "和": " and ", "且": " and "},
    **{chr(code): f"\\{unicodedata.name(chr(code)).split()[-1].lower()} " for code in range(0x3B1, 0x3CA)},
}
_COMMANDS = {
    spelling: token
    for token, spellings in {
        "": "left right big Big bigg Bigg bigl bigr Bigl Bigr displaystyle textstyle rm bf limits euro pounds yen"
        " small large Large LARGE huge Huge textdollar middle strut therefore checkmark",
        " ": "quad qquad space thinspace enspace",
        r"\frac": "dfrac tfrac cfrac",
        r"\binom": "dbinom tbinom",
        r"\setminus ": "backslash",
        r"\cup ": "bigcup",
        r"\vec": "overrightarrow",
        r"\epsilon": "varepsilon",
        r"\phi": "varphi",
        r"\{\}": "emptyset varnothing",
        r"\{": "lbrace",
        r"\}": "rbrace",
        "*": "cdot times ast",
        "/": "div",
        "≤": "le leq leqq leqslant",
        "≥": "ge geq geqq geqslant",
        "<": "lt",
        ">": "gt",
        "≠": "ne neq",
        "≈": "approx simeq",
        ":": "colon",
        "'": "prime",
        "=": "equiv",
        "∈": "in",
        "±": "pm",
        "∓": "mp",
        "(": "langle",
        ")": "rangle",
        "|": "vert lvert rvert mid",
        "°": "degree textdegree",
        "...": "dots ldots cdots",
        " or ": "lor vee",
        " and ": "land wedge",
        r"\mod ": "bmod",
    }.items()
    for spelling in spellings.split()
}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d),\\! ?(?=\d{3}(?!\d))", "{,}"),
        (r"(?<!\\)\\(?:[,;: ]|$)|~|\s|\\(?:[hv]space|[hv]?phantom)\{[^{}]*\}", " "),
        (r"(?<=\\\\)\[-?[\d.]+ ?(?:pt|e[mx]|[cm]m)\]", " "),
        (r"^\['([^']*)'\]$|^\*\*(.*)\*\*$", r"\1\2"),
        (r"\\!|\\?\$|(?<!\\)\\[()\[\]]", ""),
        (r" +", " "),
        (r"(?:\{\})?\^ ?(?:\{ ?(?:\\circ|°) ?\}|\\circ)|(?<=\d)\^\{?o\}?$", "°"),
        (r"\^ ?(?:\{ ?('+) ?\}|('))", r"\1\2"),
        (r"\\(vec|hat|bar|dot) ([A-Za-z])", r"\\\1{\2}"),
        (r"^(\([^()]*,.*\))\^\{?(?:T|\\top)\}?$", r"\1"),  # a column vector
        (r"\\log_(\d)(?=\d++(?! ?[\w(\\{]))", r"\\log_{\1}"),
        # A system of equations, or a function in pieces.
        (r"\\\{ ?\\begin\{(?:array\} ?\{\w*|aligned|matrix)\}(.*)\\end\{\w+\} ?\.?$", r"\\begin{cases}\1\\end{cases}"),
        (r"\\(begin|end)\{(?:align|gather|dcases)(?:ed|\*)?\}", r"\\\1{cases}"),
        (r"(?:(?<=\\begin\{cases\})|(?<=\\\\)) ?&|[,;.] ?(?=&|\\\\|\\end)|(?<=&) ?\\text\{ ?(?:if|for) ?\}", " "),
        (r"\\%| ?\b(?:per ?cent|pct)\b", "%"),
        (r"(?<=\d)\{,\} ?(?=\d{3}(?!\d))", ""),
        (r"(?<=\d)\{,\}(?=\d)", "."),
        (r"(?<![\d.^_])\d{1,3}(?: \d{3})+(?![\d/])", lambda found: found[0].replace(" ", "")),
        (r"(?<![\d.^_/])(\d+) (?:and )?(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
        (r"(\.\d{0,12}?)(\d{1,6}?)\2{2,}\.\.\.", r"\1\\overline{\2}"),
        (r"(?<=\d)\.\.\.(?!\S)", ""),
        (r"(\\frac|\\binom) ?(\d) ?(\d)", r"\1{\2}{\3}"),
        (r"\^\{?(?:\\\w+\{)?(st|nd|rd|th)\b\}*", r"\1"),
        (r"\\(?:text)?color\{\w+\}|\\(?:boxed|mathbf|boldsymbol|bm|underline)\b|& ?(?==)", ""),
        (r"\{([^{}]*)\\over\b([^{}]*)\}", r"\\frac{\1}{\2}"),
        (r"\{([^{}]*)\\choose\b([^{}]*)\}", r"\\binom{\1}{\2}"),
        (r"(?<=\d) ?x ?(?=10\^)|(?<=\d) x (?=\d)", "*"),
        (r"\*\*", "^"),
        (r"<=", "≤"),
        (r">=", "≥"),
        (r"(?<= )!=", "≠"),
        (r"\+/-", "±"),
        (r"\+ ?C$", "+c"),
        (r"(?i)\b([ap])\.m\b\.?", r"\1m"),
        # After a number and a space, and nowhere else, these letters are units.
        (r"^((?:\w ?= ?)?-?[\d.,]+) (?=[mgshlLNJWVK](?:$|/[a-z]|\^\{?[23]\}?$))", rf"\1 {WORD}"),
    ]
]
# These need to know which letters are words.
_WORD_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (rf"(?<=\d) ?\((?! ?{WORD}?[A-E] ?\))((?:[^\W\d_]|[ .{WORD}])+)\)$", r" \1"),  # a unit in parentheses
        (rf"(?<!\d )[\\{WORD}](max|min)(?= ?[}}=])", rf"{WORD}\1imum"),  # a name, and no function
        (rf"\\mu +{WORD}", f" {WORD}micro"),
        (rf"(?:(?<=\d )|{WORD}([kM]) +)\\Omega$", rf"{WORD}\1ohm"),
        (rf"(?<=\d) ?/ *(?={WORD}[a-z]{{3}})", f" {WORD}per "),
        (rf"/ *\( *({WORD}[^()]*)\) *$", r"/\1"),
        (rf"\( *{WORD}?mod +(\d+)\)", r"\\pmod{\1}"),
        (rf"(?<=\S) (?:{WORD}?or |(?=\())(\(?) ?{WORD}?(?:approximately|about)\b", r" \1or"),
        (rf"(?<=\S) \( ?(?:{WORD}?or\b|≈)([^()]*)\)$", r" or \1"),
        (rf"^(?:{WORD}?for )?{WORD}?all (?=[a-z] ?[<≤>≥∈])", ""),
    ]
]
_STYLE = re.compile(r"\\(?:boxed|fbox|mathbf|mathit|mathsf|bold|boldsymbol|bm|underline|operatorname) ?\{([^{}]*)\}")
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|mathrm|[mh]box|emph) ?\{((?:[^{}]|\{[^{}]*\})*)\}")
_REMARK = re.compile(rf"(?<=\S)[, ]++\(?(?:{WORD}?(?:since|because|where)\b.*|[kmn] ?∈ ?\\mathbb\{{Z\}}\)? *)$")
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_CHOICE = re.compile(r"(?i:option |choice )?(?:\( ?([A-Ja-j]) ?\)|([A-J])(?: ?[.:)](?= |$)|$)|([a-j])\)?$)[.: ]*(.*)")
_CHOICE_AT_THE_END = re.compile(r"(.*[\d}]) (\([A-E]\))")
_MORE_THAN_A_CHOICE = re.compile(r"^[*/^=+,]|\([A-J]\)| \(?b\)|(?:^|\b(?:or|and) |, )[A-J]\b(?! [a-z]{3})")
_SHORT_WORDS = {"is", "no", "on", "of", "to", "if", "in", "so", "it", "ok", "oh", "hi", "we", "he"}
_TOKEN = re.compile(
    r"\d*\.\d*\\(?:overline|bar|dot)(?:\{\d+\}|\d)|(?:\d+\.\d+|\.\d+|\d+)(?:[eE][-+]?\d+)?"
    rf"|\\(?:begin|end)\{{\w+\}}|\\(?:mathbb|vec|hat|bar|d?dot|overline)\{{\w+\}}|\\[A-Za-z]+|\\.|{WORD}?[^\W\d_]+|\S"
)


def normalise(text: str) -> str:
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda found: "^{" + unicodedata.normalize("NFKC", found[0]) + "}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda found: " " + unicodedata.normalize("NFKC", found[0]), text)
    text = re.sub("[₀-₉]+", lambda found: "_{" + unicodedata.normalize("NFKC", found[0]) + "}", text)
    if "&" not in text and r"\begin" not in text:
        text = re.sub(r"\\\\(?=[A-Za-z]{2})", r"\\", text)  # escaped once too often
    text = re.sub(r"(?<=\d) ?\\q?quad ?(?=\w+ ?=)", ", ", text)
    characters = str.maketrans(_CHARACTERS)
    text = unicodedata.normalize("NFKC", text.translate(characters)).translate(characters)
    text = re.sub(r"\\\\|\\([A-Za-z]+)", lambda found: _COMMANDS.get(found[1], found[0]), text)
    text = _STYLE.sub(r" \1 ", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text.strip())  # type: ignore[call-overload]
    for _ in range(2):  # bold around text
        text = _TEXT.sub(_mark_words, text)
    text = " ".join(text.split())
    for pattern, replacement in _WORD_REWRITES:
        text = pattern.sub(replacement, text)
    text = _REMARK.sub("", text)
    # In brackets, and with no other comma to tell them from, the commas of (1,200) separate coordinates.
    if ", " in text or not re.search(r"(?:[(\[]|\\\{)[^()]*,", text):
        text = _THOUSANDS.sub(lambda found: found[0].replace(",", ""), text)
    return " ".join(text.split()).rstrip(" .,;")


def plain_text(text: str) -> str:
    """Normalised, with no mark on its words."""
    return normalise(text).replace(WORD, "")


def choice(text: str) -> tuple[str, str]:
    """The letter of a multiple-choice answer such as `(B) 42`, and the option's text. Empty for any other answer."""
    text = plain_text(text[:MAX_CHARACTERS])
    if last := _CHOICE_AT_THE_END.fullmatch(text):
        text = f"{last[2]} {last[1]}"
    found = _CHOICE.fullmatch(text)
    if not found or _MORE_THAN_A_CHOICE.search(found[4]) or re.match(r"\(?[a-j]\) ?[-(] ?\D", text):
        return "", ""
    return (found[1] or found[2] or found[3]).upper(), found[4]


def tokens(normalised: str, as_formula: bool) -> Iterator[str]:
    r"""Numbers, commands, words, single letters and signs. A function written without its backslash gets one.

    With `as_formula`, the letters of `3mg`, `\mathrm{n}` and `2e-1` are symbols, and not units or an exponent.
    """
    previous = ""
    if as_formula:
        normalised = re.sub(rf"{WORD}(?=[A-Za-z](?![A-Za-z]))|(?<=\d)(?=e[-+])", " ", normalised)
    for found in _TOKEN.finditer(normalised):
        letters = found[0].removeprefix(WORD)
        may_be_a_unit = not as_formula and (previous[-1:].isdigit() or previous in ("}", "°", r"\pi"))
        if not letters.isalpha():
            yield found[0]
        elif letters.lower() in ("and", "or"):
            yield letters.lower()
        elif letters in FUNCTIONS | {"sqrt", "pi", "mod"} and not (
            is_unit(letters) and not re.match(r" ?[\w(\\{^_]", normalised[found.end() :])
        ):
            yield "\\" + letters
        elif letters.lower() in ("inf", "infinity", "oo"):
            yield r"\infty"
        elif letters == "U" and previous in (")", "]"):
            yield r"\cup"
        elif letters != found[0] or _is_word(found) or (may_be_a_unit and len(letters) > 1 and is_unit(letters)):
            yield WORD + letters
        else:
            yield from letters
        previous = found[0]


def _mark_words(found: re.Match[str]) -> str:
    if found[1].strip() in ("e", "i"):
        return f" {found[1]} "
    return " " + re.sub(rf"(?<![\\A-Za-z{WORD}])(?=[^\W\d_])", WORD, found[1]) + " "


def _is_word(found: re.Match[str]) -> bool:
    """Tells "ten" and "it is" from the products `abc`, `mgh` and `e^{ikx}`."""
    letters, left, right = found[0], found.string[: found.start()][-1:], found.string[found.end() :][:1]
    if not letters.isascii():
        return True
    if re.fullmatch("[abcdxyz]+", letters) or not re.search("(?i)[aeiouy]", letters) or right in ("^", "_"):
        return False
    if (left in ("", " ") or re.search(r"ty-\Z", found.string[: found.start()][-3:])) and right in " ,.:!":
        return len(letters) > 2 or letters.lower() in _SHORT_WORDS
    return len(letters) > 3
