"""DICOM codes for the structure that a label name denotes, from the tables in pydicom."""

import re
from functools import cache
from typing import NamedTuple

from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

_SYNONYMS = {
    "neoplasm": "tumor tumour tumors tumours cancer carcinoma glioma meningioma gtv",
    "neoplasm secondary": "metastasis metastases",
    "lesion": "lesions",
    "nodule": "nodules",
    "cyst": "cysts",
    "edema": "oedema",
    "hemorrhage": "haemorrhage",
    "esophagus": "oesophagus",
    "liver": "hepatic",
    "lung": "lungs pulmonary",
    "kidney": "kidneys renal",
    "vertebra": "vertebrae",
    "intestine": "bowel",
    "inferior vena cava": "ivc postcava",
}
_CANONICAL_TERMS = {token: term for term, tokens in _SYNONYMS.items() for token in tokens.split()}
_STOP_WORDS = {"of", "the", "gland", "urinary", "muscle"}
_SUBREGION_WORDS = {"whole", "core", "enhancing"}


class SegmentCodes(NamedTuple):
    category: Code
    property_type: Code
    region: Code | None = None  # the location of a lesion
    laterality: Code | None = None


def find_segment_codes(name: str) -> SegmentCodes:
    """Return the codes of an organ such as ``kidney_left`` or a lesion such as ``liver tumor``, or else of tissue."""
    organs, lesions, tokens = _load_context_group("cid7192"), _load_context_group("cid7159"), _tokenize_name(name)
    if tokens in organs:
        return SegmentCodes(codes.cid7150.AnatomicalStructure, organs[tokens])
    sides = [code for token, code in (("left", codes.SCT.Left), ("right", codes.SCT.Right)) if token in tokens]
    side, tokens = sides[0] if len(sides) == 1 else None, tokens - {"left", "right"}
    if tokens in organs:
        return SegmentCodes(codes.cid7150.AnatomicalStructure, organs[tokens], laterality=side)
    for key in sorted(lesions, key=len, reverse=True):
        # With other tokens, it may be an organ that contains the lesion, as in "kidney and tumor".
        region = organs.get(tokens - key)
        if key <= tokens and not key & {"background", "normal"} and (region or tokens - key <= _SUBREGION_WORDS):
            return SegmentCodes(codes.cid7150.MorphologicallyAbnormalStructure, lesions[key], region, region and side)
    return SegmentCodes(codes.SCT.Tissue, codes.SCT.Tissue)


@cache
def _load_context_group(group: str) -> dict[frozenset[str], Code]:
    """Return a context group of DICOM part 16, keyed by the tokens of each code's meaning."""
    concepts = sorted(getattr(codes, group).concepts.values(), key=lambda code: code.scheme_designator == "SCT")
    return {tokens: code for code in concepts if (tokens := _tokenize_name(code.meaning))}


def _tokenize_name(name: str) -> frozenset[str]:
    tokens = re.findall(r"[^\W_]+", name.casefold().replace("gall bladder", "gallbladder"))
    return frozenset(" ".join(_CANONICAL_TERMS.get(token, token) for token in tokens).split()) - _STOP_WORDS
