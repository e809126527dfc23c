"""The tasks that the benchmarks use. Each is DATA/NAME/{train,test}.jsonl with text and label."""

from typing import Any

TASKS: dict[str, dict[str, Any]] = {
    # The template and words of Sun et al. (2022).
    "sst2": {
        "template": "{text} . It was {answer} .",
        "label_words": {"negative": ["bad"], "positive": ["great"]},
    },
    # That paper has no TREC. This follows its AG News template, and "Expression" stands in for
    # "Abbreviation", which is three tokens.
    "trec": {
        "template": "{answer} question: {text}",
        "label_words": {"Abbreviation": ["Expression"]},
    },
}

# The prompt that a user of a chat model might start from. The template is bbt's default.
ONE_LINERS = {
    "sst2": "Classify the review as negative or positive.",
    "agnews": "Classify the news as World, Sports, Business or Tech.",
    "trec": (
        "Classify the question as Abbreviation, Description, Entity, Human, Location or Number."
    ),
}

_REVIEW = TASKS["sst2"]
_PAIR = "{text_a} ? {answer} , {text_b}"
# The seven tasks of Sun et al. (2022), with that paper's templates and words.
PAPER: dict[str, dict[str, Any]] = {
    "sst2": _REVIEW,
    "yelp": _REVIEW,
    "agnews": {
        "template": "{answer} News: {text}",
        "label_words": {word: word for word in ("World", "Sports", "Business", "Tech")},
    },
    "dbpedia": {
        "template": "[ Category: {answer} ] {text}",
        "label_words": {
            "EducationalInstitution": "Education",
            "OfficeHolder": "Office",
            "MeanOfTransportation": "Transportation",
            "NaturalPlace": "Natural",
            "WrittenWork": "Written",
        },
    },
    "snli": {
        "template": _PAIR,
        "label_words": {"entailment": "Yes", "neutral": "Maybe", "contradiction": "No"},
    },
    "rte": {"template": _PAIR, "label_words": {"entailment": "Yes", "not_entailment": "No"}},
    "mrpc": {"template": _PAIR, "label_words": {"equivalent": "Yes", "not_equivalent": "No"}},
}
