"""Removing the text that a continued reply repeats."""

import random

import pytest

from trioflux.models.overlap import MIN_OVERLAP_CHARACTERS, OverlapFilter

KEPT_TEXT = "The quick brown fox jumps over the la"


def filter_text(kept_text, deltas):
    overlap_filter = OverlapFilter(kept_text)
    return "".join(map(overlap_filter.feed, deltas)) + overlap_filter.flush()


@pytest.mark.parametrize(
    ("kept_text", "text", "expected"),
    [
        ("10", "00", "00"),
        (KEPT_TEXT, "zy dog.", "zy dog."),
        (KEPT_TEXT, KEPT_TEXT + "zy dog.", "zy dog."),
        (KEPT_TEXT, KEPT_TEXT, ""),
        (KEPT_TEXT, KEPT_TEXT[-16:] + "zy", "zy"),
        (KEPT_TEXT, KEPT_TEXT[-15:] + "zy", KEPT_TEXT[-15:] + "zy"),
        (KEPT_TEXT, "The quick brown fox sleeps", "The quick brown fox sleeps"),
    ],
)
def test_an_overlap_of_16_characters_or_more_is_removed(kept_text, text, expected):
    assert filter_text(kept_text, [text]) == filter_text(kept_text, text) == expected


def test_text_is_buffered_only_while_it_matches():
    overlap_filter = OverlapFilter(KEPT_TEXT)
    deltas = ["quick", " brown", " cat", " jumps"]
    assert list(map(overlap_filter.feed, deltas)) == ["", "", "quick brown cat", " jumps"]


def test_the_longest_overlap_is_removed_at_any_split():
    generator = random.Random(1)
    for _ in range(500):
        kept_text = "".join(generator.choices(["ab", "a"], [9, 1], k=generator.randrange(30)))
        text = kept_text[generator.randrange(30) :] + "".join(generator.choices("ab", k=5))
        lengths = range(MIN_OVERLAP_CHARACTERS, len(text) + 1)
        overlap = max((n for n in lengths if kept_text.endswith(text[:n])), default=0)
        size = generator.randrange(1, 20)
        deltas = [text[start : start + size] for start in range(0, len(text), size)]
        assert filter_text(kept_text, deltas) == text[overlap:]
