"""The code blocks of the README and the docs."""

import json
import os
import re

from support.requirements import ROOT

_BLOCK = re.compile(r"(?:<!-- tested in (\S+) -->\n+)?^```(\w*)\n(.*?)^```$", re.M | re.S)
# A JSON object from `PAGE:INDEX` to code to prepend, with which test_docs.py verifies markers.
OVERRIDES_VARIABLE = "DOCS_CODE_OVERRIDES"


def parse_code_blocks(page):
    """Return `(test, language, code)` per block. `page` is relative to the repository root."""
    return _BLOCK.findall((ROOT / page).read_text())


def read_marked_code_blocks(page, language):
    """Return `(code, test)` per block in `language`. `test` is empty for an unmarked block."""
    overrides = json.loads(os.environ.get(OVERRIDES_VARIABLE, "{}"))
    return [
        (overrides.get(f"{page}:{index}", "") + code, test)
        for index, (test, block_language, code) in enumerate(parse_code_blocks(page))
        if block_language == language
    ]


def read_code_blocks(page, language):
    return [code for code, _ in read_marked_code_blocks(page, language)]
