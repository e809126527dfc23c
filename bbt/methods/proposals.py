"""What a proposer is asked, and how its replies become instructions."""

import re
from collections.abc import Sequence

import numpy as np

from bbt.data.examples import Examples
from bbt.prompts.prompt import Prompt
from bbt.prompts.similarity import Inputs
from bbt.prompts.template import Rendered
from bbt.text import fold

# A row with its answer, as a model would write it.
Solved = tuple[dict[str, str], str]

EXAMPLE_LENGTH = 300
_QUOTED_ROW = 30
_FEWEST_LETTERS = 8
_LONGEST_CHOICES = 600
_TAGGED = re.compile(
    r"<(instruction|prompt)>(.*?)</\1>|```\w*\n(.*?)```", re.DOTALL | re.IGNORECASE
)
_PREFACE = re.compile(
    r"\A[\s*#]*((the |new |improved |revised )*(instruction|prompt)( was| is)?|"
    r"(sure|here)[^\n:]*):[\s*]*",
    re.IGNORECASE,
)
_RUNS_ON = re.compile(r"\n\s*(Input|Answer|Output|Example)\b.*", re.DOTALL)
_SENTENCES = re.compile(r".*[.?!\u3002][\"')]?(?=\s|\Z)", re.DOTALL)


def draw_examples(
    prompt: Prompt, train: Examples, count: int, rng: np.random.Generator, refused: Inputs = ()
) -> list[Solved]:
    """As many classes as there is room for, in a random order."""
    order = rng.permutation(len(train)).tolist()
    usable = [i for i in order if train.rows[i] not in refused] or order
    turns: dict[int, int] = {}
    ranks = {}
    for i in usable:
        ranks[i] = turns[train.targets[i]] = turns.get(train.targets[i], 0) + 1
    chosen = set(sorted(usable, key=ranks.__getitem__)[:count])
    return [(train.rows[i], prompt.reader.spell(train.answer(i))) for i in usable if i in chosen]


def longest_examples(prompt: Prompt, train: Examples, count: int) -> list[Solved]:
    rows = sorted(train.rows, key=lambda row: -sum(map(len, row.values())))[:count]
    answers = prompt.reader.choices or [solution.answers[0] for solution in train.solutions]
    return [(row, max(answers, key=len)) for row in rows]


def gist(text: str) -> str:
    """Texts that differ only in case, spacing or punctuation are one."""
    return " ".join(re.findall(r"\w+", fold(text)))


def forward(prompt: Prompt, examples: Sequence[Solved]) -> Rendered:
    """Asks for the instruction after the examples."""
    given = "an answer" if prompt.writes else f"one of the answers {_choices(prompt)}"
    wanted = "how an answer is made from one" if prompt.writes else "what each answer means"
    opening = f"These inputs were each given {given}.\n\n"
    request = (
        "Write the instruction that was followed, so that someone can answer new inputs in the "
        f"same way. Say what the inputs are and {wanted}. Be brief, quote no "
        "input, and reply with the instruction alone.\nInstruction: "
    )
    return Rendered("", solved_inputs(opening, examples, f"\n\n{request}"))


def infilled(examples: Sequence[Solved]) -> Rendered:
    """Leaves a gap where the instruction would stand, before the examples."""
    return Rendered("", ("Instruction: ",), solved_inputs("\n\n", examples, ""))


def reworded(prompt: Prompt, instruction: str, examples: Sequence[Solved]) -> Rendered:
    opening = f"{task_line(prompt)}Here are some solved inputs.\n\n"
    middle = "\n\nThis instruction describes the task:\n"
    request = (
        "\n\nWrite a variation of it that is at least as clear. Keep its meaning, quote no input, "
        "and reply with the new instruction alone.\nInstruction: "
    )
    return Rendered("", (*solved_inputs(opening, examples, middle), instruction, request))


def read_instruction(reply: str, examples: Sequence[Solved], longest: int) -> str:
    """Empty if the reply holds no instruction that can be used."""
    text = reply.rpartition("</think>")[2]
    if tagged := _TAGGED.search(text):
        text = tagged[2] or tagged[3] or ""
    text = _RUNS_ON.sub("", _PREFACE.sub("", _PREFACE.sub("", text))).strip()
    if text[:1] in "\"'\u201c" and text.count(text[:1]) <= 2:
        text = text[1:].removesuffix(text[:1]).removesuffix("\u201d").strip()
    # A long reply has often been cut off, and then its last sentence is not whole.
    if len(text) > longest * 2 // 3:
        sentences = _SENTENCES.match(text[: longest + 1])
        whole = sentences[0] if sentences else text
        text = whole if len(whole) <= longest else ""
    # A copy of a row would put it into a prompt that its owner takes for an instruction alone.
    starts = (fold(cell)[:_QUOTED_ROW] for row, _ in examples for cell in row.values())
    if any(len(start) == _QUOTED_ROW and start in fold(text) for start in starts):
        return ""
    text = text.encode(errors="ignore").decode()
    return text if len(re.sub(r"\W", "", text).encode()) >= _FEWEST_LETTERS else ""


def task_line(prompt: Prompt) -> str:
    return "" if prompt.writes else f"A task has the answers {_choices(prompt)}. "


def _choices(prompt: Prompt) -> str:
    choices = ", ".join(prompt.verbalizer.choices)
    if len(choices) <= _LONGEST_CHOICES:
        return choices
    return f"{choices[:_LONGEST_CHOICES].rpartition(',')[0]}, and more"


def shown_input(row: dict[str, str]) -> str:
    cells = [f"{name}: {cell}" if len(row) > 1 else cell for name, cell in row.items()]
    return "\n".join(cell[: EXAMPLE_LENGTH // len(cells)] for cell in cells)


def solved_inputs(opening: str, examples: Sequence[Solved], closing: str) -> tuple[str, ...]:
    """The inputs take the places of a row's fields, so a short context cuts them and no more."""
    parts = [opening]
    for row, word in examples:
        parts[-1] += "Input: "
        parts += [shown_input(row), f"\nAnswer: {word[:EXAMPLE_LENGTH]}\n\n"]
    parts[-1] = parts[-1].rstrip() + closing
    return tuple(parts)
