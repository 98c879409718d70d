"""A GBNF grammar admits the texts that it does in llama.cpp."""

import itertools
import random
import re

import pytest
import xgrammar
from llguidance import LLParserLimits
from tokenizers import Tokenizer

from sapwood.grammar import counts, lexing, matchers
from sapwood.grammar.constraint import Constraint
from sapwood.grammar.matchers import load_tokenizer, new_matcher, problem_of
from sapwood.grammar.spelling import exact_tokenizer
from sapwood.grammar.translate import Translator
from sapwood.protocol.messages import Vocabulary
from tests.grammar.matching import admits, matcher_of, wander

LETTERS = "abéè"  # the last two share their first byte
SHORT_TEXTS = [
    "".join(each) for size in range(5) for each in itertools.product(LETTERS, repeat=size)
]
NAMES = ["root", "start", "Rule-1", "rule-1"]
REPEATS = ["*", "+", "?", "{2}", "{0,2}", "{1,}", "{2,3}"]
JSON = r"""
root ::= object
value ::= object | array | string | number | ("true" | "false" | "null") ws
object ::= "{" ws (string ":" ws value ("," ws string ":" ws value)*)? "}" ws
array ::= "[" ws (value ("," ws value)*)? "]" ws ws
string ::= "\"" ([^"\\\x7F\x00-\x1F] | "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4}))* "\"" ws
number ::= "-"? ([0-9] | [1-9] [0-9]{0,15}) ("." [0-9]+)? ws
ws ::= ([ \t\n] ws)?
"""
SUMS = r"""
root ::= (sum "=" ws term "\n")+
sum ::= term ([-+*/] term)*
term ::= [a-z] [a-z0-9_]* ws | [0-9]+ ws | "(" ws sum ")" ws
ws ::= [ \t\n]*
"""


def random_grammar(rng):
    def item(depth):
        match rng.choice(["literal"] * 3 + ["set", "name", "name"] + ["group", "repeat"] * depth):
            case "literal":
                spellings = ["a", "b", "é", r"\u0061", r"\u00e9", r"\U000000E8"]
                return '"{}"'.format("".join(rng.choices(spellings, k=rng.randint(1, 3))))
            case "set":
                return rng.choice(["[ab]", "[^a]", r"[b-\u00e8]", "[^éb]", "[aé]"])
            case "name":
                return rng.choice(NAMES)
            case "group":
                return f"({choice(depth - 1)})"
        return f"({item(depth - 1)}){rng.choice(REPEATS)}"

    def choice(depth):
        series = (" ".join(item(depth) for _ in range(rng.randint(1, 3))) for _ in range(2))
        return " | ".join([*series][: rng.randint(1, 2)])

    # The last option lets each rule end.
    return "\n".join(f'{name} ::= {choice(2)} | "{rng.choice(["", *LETTERS])}"' for name in NAMES)


@pytest.mark.parametrize(
    ("num_grammars", "limits"), [(100, {}), (40, {"_MAX_EXACT": 0}), (30, {"_MAX_STEPS": 0})]
)
def test_random_grammars_admit_what_xgrammar_does(monkeypatch, num_grammars, limits):
    for name, value in limits.items():  # as if the grammars were huge
        monkeypatch.setattr(lexing, name, value)
    rng = random.Random(num_grammars)
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)
    num_admitted = 0
    for _ in range(num_grammars):
        grammar = random_grammar(rng)
        ours = matcher_of("ebnf", grammar)
        theirs = xgrammar.GrammarMatcher(
            compiler.compile_grammar(grammar), terminate_without_stop_token=True
        )
        walks = {wander(ours, rng, LETTERS.encode(), 20) for _ in range(5)} - {None}
        for text in [*SHORT_TEXTS, *walks]:
            theirs.reset()
            expected = theirs.accept_string(text) and theirs.is_terminated()
            assert admits(ours, text) == expected, (grammar, text)
            num_admitted += expected
    assert num_admitted > 100


def random_counts(rng):
    """A grammar of counted words, and the same as a regex."""

    def count(*leasts):
        least = rng.choice(leasts)
        return f"{{{least},{rng.randint(max(least, 2), 4)}}}"

    def word():
        letter = rng.choice(["a", "[ab]", "[bé]"])
        if rng.random() < 0.3:
            return f"({rng.choice(['a', '[ab]', '[abé]'])} {letter}{count(0, 0, 1)})"
        return letter + count(0, 1, 1, 1, 2, 3)

    def gap():
        return rng.choice(["", "", "", "é?", "b?", "é*", "(é? b?)", "(|é é)", "é"])

    piece = rng.choice([word(), f"({word()}|{word()})", f"({word()}|é)"])
    loop = f"({gap()} {piece} {gap()}){count(0, 1, 1, 1, 2, 3)}"
    whole = f"({gap()} {loop} {gap()}){rng.choice(['', '', '', '{2}', '{1,2}'])}"
    return "root ::= " + re.sub(r"\[.*?\]|([abé])", _quoted, whole), whole.replace(" ", "")


def _quoted(found):
    return f'"{found[1]}"' if found[1] else found[0]


def test_counts_of_counts_keep_their_language(monkeypatch):
    monkeypatch.setattr(counts, "MAX_WAYS", 0)  # as if they were large
    rng = random.Random(0)
    for _ in range(250):
        grammar, pattern = random_counts(rng)
        ours, plain = matcher_of("ebnf", grammar), matcher_of("regex", pattern)
        for _ in range(120):
            runs = (rng.choice("aaabé") * rng.randint(1, 6) for _ in range(rng.randrange(5)))
            text = "".join(runs)
            assert admits(ours, text) == admits(plain, text), (grammar, text)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= line "."\nline ::= [^\\n]+', ["Rome.", "a.b."], ["Rome", "."]),
        (r'root ::= "caf\u00e9\xe9\U0001F332"', ["caféé🌲"], ["caf"]),
        ('root ::= " May" ("," | ", and") " June" | "(" root ")"', [" May, June"], [" May, "]),
        ('root ::= "a" # or\r\n  | "b"\r\n', ["a", "b"], ["ab"]),
        ('root ::= "\\[\t#\\]\\"\\\\/"', ['[\t#]"\\/'], ["["]),
        (r"root ::= [a\-c^&&~~[\]/+-]+", ["a-c^&~[]/+"], ["b", ","]),
        (r"root ::= [^-] [] [^] [\x00-\U0010FFFF] . [z-a]?", ["x🌲\n"], ["-aa", "xaam"]),
        ('root ::= "ab"{2}{ 1 , 2 } "c"{0} "d"+?', ["abab", "ababababdd"], ["ababab", "ababc"]),
        ('root ::= a-b a_b A-B 1\na-b ::= "w"\na_b ::= "x"\nA-B ::= "y"\n1 ::= "z"', ["wxyz"], []),
        ('root ::= "a"\nroot ::= | "b" |', ["", "b"], ["a"]),
        ('root ::= "a\nstart: b"', ["a\nstart: b"], []),
        ('root ::= root "a" | "b"', ["baa"], ["ab"]),
        ('root ::= ("(" root ")"){2,} | "x"{0}', ["()()", "(()())()()"], ["()", "x"]),
        (SUMS, ["1+(a1 *2)=x\n", "a=b \n\nc=d\n"], ["1+2", "1=2"]),
        (JSON, ['{"a": [1, {"b": "\\u00e9"}] }'], ['{"a": [1,]}']),
        ('?start: "a" | "b"', ["a"], ["ab"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_each_piece_of_syntax(grammar, good, bad):
    matcher = matcher_of("ebnf", grammar)
    assert [text for text in good + bad if admits(matcher, text)] == good


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= "a"\nb ::= "\\d"', r"line 2.*\\d is not an escape"),
        ('root ::= "a', "line 1"),
        ('root ::= ("a"', r"expected \)"),
        ('root ::= "a")', "expected a rule"),
        ("root ::= *", "nothing to repeat"),
        ('root ::= "a"{3,2}', "m <= n"),
        ("root ::= leaf", "no rule named leaf"),
        ("root ::= <oak tree>", "no such token"),
        ("root ::= <[999]>", "no such token"),
        ('root ::= !<[97]>* "b"', "lets text stand where"),
    ],
)
def test_a_fault_is_named(grammar, cause):
    with pytest.raises(ValueError, match=cause):
        matcher_of("ebnf", grammar)


@pytest.fixture(scope="module")
def real(wordy_model):
    """The real tokenizer, and a maker of matchers for it."""
    given = Tokenizer.from_file(f"{wordy_model}/tokenizer.json")
    source, special_ids = exact_tokenizer(given.to_str())
    tokenizer = load_tokenizer(Vocabulary(source, 49152, [2]))
    translator = Translator(tokenizer, special_ids, None)
    return tokenizer, lambda text: new_matcher(
        tokenizer, translator.grammar(Constraint("ebnf", text))
    )


def follows_masks(matcher, token_ids):
    """Whether they can be the whole output, so that EOS may follow."""
    matcher = matcher.deep_copy()
    for token_id in token_ids:
        if not matcher.compute_logit_bias()[token_id]:
            assert problem_of(matcher) is None
            return False
        matcher.consume_token(token_id)
    return matcher.is_accepting() and bool(matcher.compute_logit_bias()[2])


def test_token_literals(real):
    tokenizer, compiled = real
    words, yes = tokenizer.tokenize_str("Oaks grow."), tokenizer.tokenize_str("yes")
    matcher = compiled('root ::= <repo_name> !<[4]>* <[4]> "yes"')
    assert follows_masks(matcher, [3, *words, 5, 4, *yes]) and follows_masks(matcher, [3, 4, *yes])
    assert not any(follows_masks(matcher, [3, wrong, 4, *yes]) for wrong in (2, 4))
    # One token may suit several literals.
    matcher = compiled('root ::= !<[33]> "a" | !<[34]> "b" | <[35]> "c"')
    ends = {end: tokenizer.tokenize_str(end) for end in "abc"}
    admitted = [
        "".join(end for end in ends if follows_masks(matcher, [first, *ends[end]]))
        for first in (33, 34, 35, 36)
    ]
    assert admitted == ["b", "a", "abc", "ab"]


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        (JSON, '{"tree": "An oak, which is old", "rings": [1, 2.5, {"a": null}]}'),
        (SUMS, "oak +(12 *ash) = elm\n"),
        ('root ::= "(" root ")" | [^\\n]+ "."', "(The capital of Italy is Rome.)"),
    ],
    ids=["json", "sums", "ambiguous"],
)
def test_masks_of_a_real_vocabulary_stay_within_the_matchers_limits(real, grammar, text):
    tokenizer, compiled = real
    assert follows_masks(compiled(grammar), tokenizer.tokenize_str(text))


@pytest.mark.parametrize(
    "root",
    [
        '(word " "?){1,200}',
        '(word " "?){10,200}',
        '(" "? word [ \\n]*){0,200} "."',
        '((word | [0-9]{1,5}) " "?){1,200}',
        '(word | " "){1,400}',
        '(name " "?){1,200}',
        '(line "\\n"?){1,10}',
        '([^\\n]{10,80} "\\n"?){1,10} "."',
    ],
)
def test_counts_of_counts_take_little_work_for_each_mask_of_a_long_text(real, monkeypatch, root):
    # Work stands for time: this is a quarter of what llguidance allows a mask by default.
    monkeypatch.setattr(matchers, "_LIMITS", LLParserLimits(step_lexer_fuel=50_000))
    tokenizer, compiled = real
    rules = "word ::= [a-zA-Z,.]{1,20}\nname ::= [a-zA-Z,.] [a-z,.]{0,19}\nline ::= [^\\n]{1,80}"
    text = " ".join(["The oak grows slowly in temperate woods, and its acorns feed the jays."] * 11)
    assert follows_masks(compiled(f"root ::= {root}\n{rules}"), tokenizer.tokenize_str(text))
