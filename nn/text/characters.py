"""What each version of the features makes of a character. Keys are stored, so a version must never change."""

import functools
import re
import unicodedata

import numpy as np

LATEST = 2
LONGEST_RUN = 8

# A character is a SPACE between words, a word ALONE, or a letter. A letter's kind says how long the runs that end
# with it are: 16 times the shortest, plus the longest.
SPACE, ALONE = 0, 1
LAST_KIND = 0x40000  # All later characters are of this one's kind.

# These are code points of Unicode 14. They are written out, since Python's own tables change with its release.
_SPACES = "9-D 1C-20 85 A0 1680 2000-200A 2028-2029 202F 205F 3000"
_MORE_SPACES = "0-1F 7F-9F F0B 1361"  # Control characters, and what Tibetan and Ethiopic put between words.
# Punctuation and symbols of Latin texts, Chinese characters, kana and emoji.
_ALONE = "21-2F 3A-40 5B-60 7B-BF 2010-2BFF 2E80-9FFF 1F000-3FFFF"
# The punctuation and symbols of all other scripts.
_MORE_ALONE = """
D7 F7 3F6 482 55A-55F 589-58A 58D-58F 5BE 5C0 5C3 5C6 5F3-5F4 606-60F 61B 61D-61F 66A-66D 6D4 6DE 6E9 6FD-6FE
700-70D 7F6-7F9 7FE-7FF 830-83E 85E 964-965 970 9F2-9F3 9FA-9FB 9FD A76 AF0-AF1 B70 BF3-BFA C77 C7F C84 D4F D79
DF4 E3F E4F E5A-E5B F01-F17 F1A-F1F F34 F36 F38 F3A-F3D F85 FBE-FC5 FC7-FCC FCE-FDA 104A-104F 109E-109F 10FB
1360-1368 1390-1399 1400 166D-166E 169B-169C 16EB-16ED 1735-1736 17D4-17D6 17D8-17DB 1800-180A 1940 1944-1945
19DE-19FF 1A1E-1A1F 1AA0-1AA6 1AA8-1AAD 1B5A-1B6A 1B74-1B7E 1BFC-1BFF 1C3B-1C3F 1C7E-1C7F 1CC0-1CC7 1CD3
2CE5-2CEA 2CF9-2CFC 2CFE-2CFF 2D70 2E00-2E2E 2E30-2E5D A490-A4C6 A4FE-A4FF A60D-A60F A673 A67E A6F2-A6F7
A828-A82B A836-A839 A874-A877 A8CE-A8CF A8F8-A8FA A8FC A92E-A92F A95F A9C1-A9CD A9DE-A9DF AA5C-AA5F AA77-AA79
AADE-AADF AAF0-AAF1 ABEB FD3E-FD4F FDCF FDFD-FDFF FE45-FE46 FFFC-FFFD 10100-10102 1039F 103D0 1056F 10857 1091F
1093F 10A50-10A58 10A7F 10AF0-10AF6 10B39-10B3F 10B99-10B9C 10EAD 10F55-10F59 10F86-10F89 11047-1104D
110BB-110BC 110BE-110C1 11140-11143 11174-11175 111C5-111C8 111CD 111DB 111DD-111DF 11238-1123D 112A9
1144B-1144F 1145A-1145B 1145D 114C6 115C1-115D7 11641-11643 11660-1166C 116B9 1173C-1173E 1183B 11944-11946
119E2 11A3F-11A46 11A9A-11A9C 11A9E-11AA2 11C41-11C45 11C70-11C71 11EF7-11EF8 11FFF 12470-12474 12FF1-12FF2
16A6E-16A6F 16AF5 16B37-16B3B 16B44 16E97-16E9A 16FE2 1BC9F 1DA87-1DA8B 1E95E-1E95F
"""
# Unicode's "default ignorable" characters: soft hyphens, joiners, marks of direction, variation selectors.
_INVISIBLE = """
AD 34F 61C 115F-1160 17B4-17B5 180B-180F 200B-200F 202A-202E 2060-206F 3164 FE00-FE0F FEFF FFA0 FFF0-FFF8
1BCA0-1BCA3 1D173-1D17A E0000-E0FFF
"""
# Most writers leave out the vowel marks of Hebrew and Arabic, and the stroke that stretches an Arabic word.
_OPTIONAL = "591-5BD 5BF 5C1-5C2 5C4-5C5 5C7 640 64B-652 670"

# The shortest and the longest run in each script. All include 4, so that a word keeps its keys of version 1.
_RUNS = {
    # Hebrew, Arabic and the scripts of India join many short prefixes and endings to a word.
    (3, 5): "590-DFF",
    # Thai, Lao, Burmese, Khmer, the Tai scripts, Balinese and Javanese have no spaces between words.
    (2, 5): "E00-EFF 1000-109F 1780-17FF 1950-19DF 1A20-1AAF 1B00-1B7F A980-A9FF AA60-AADF 11700-1174F",
    # A character of Korean or Yi is a whole syllable.
    (1, 4): "1100-11FF A000-A48F A960-A97F AC00-D7FF",
}


def _spans(ranges: str) -> list[tuple[int, int]]:
    return [(int(ends[0], 16), int(ends[-1], 16)) for ends in (each.split("-") for each in ranges.split())]


_DROPPED = re.compile("[" + "".join(f"{a:c}-{b:c}" for a, b in _spans(f"{_INVISIBLE} {_OPTIONAL}")) + "]")


def fold(text: str, version: int) -> str:
    """The text without the differences that its keys ignore."""
    if text.isascii():
        return text.lower()
    if version == 1:
        return unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    # A dropped character may keep a letter from its accent, and an Arabic ligature may unfold into one.
    text = _DROPPED.sub("", unicodedata.normalize("NFKC", _DROPPED.sub("", text))).casefold()
    # In Turkish, İ is the capital of i, and I of a dotless i. Without the language, all four must be one letter.
    return text.replace("i\u0307", "i").replace("ı", "i").replace("’", "'").replace("ʼ", "'")


@functools.cache
def kinds(version: int, runs: tuple[int, int] | None) -> np.ndarray:
    """The kind of each character. `runs` replaces the lengths that the scripts have, and (0, 0) means no runs."""

    def letter(shortest: int, longest: int) -> int:
        return 16 * max(shortest, 1) + longest

    def assign(ranges: str, kind: int) -> None:
        for first, last in _spans(ranges):
            table[first : last + 1] = kind

    table = np.full(LAST_KIND + 1, letter(*runs or (4, 4)), np.uint8)
    if version > 1 and runs is None:
        for lengths, ranges in _RUNS.items():
            assign(ranges, letter(*lengths))
    assign(_ALONE if version == 1 else f"{_ALONE} {_MORE_ALONE}", ALONE)
    assign(_SPACES if version == 1 else f"{_SPACES} {_MORE_SPACES}", SPACE)
    return table
