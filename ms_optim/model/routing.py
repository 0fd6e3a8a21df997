"""Which parameters get Muon when nobody says."""

import re

from mindspore import Parameter

MAX_LOGITS = "max_logits_val"  # in the name of a statistic, which gets no update

# Each is a whole part of the dotted name, in any letter case. A bare "head" or "output" counts
# only at the top of a network, where it cannot be a layer of an attention block.
_EMBEDDING = re.compile(
    r"(^|\.)(\w*embedding\w*|(\w+_)?(emb|embed|embeds)(_\w+|\d*)|wte|wpe)(\.|$)", re.IGNORECASE
)
_HEAD = re.compile(
    r"(^|\.)(lm_?head|output_layer|output_head|unembed\w*|classifier)(\.|$)"
    r"|^((model|net|network|backbone|transformer)\.)*(head|output)(\.weight)?$",
    re.IGNORECASE,
)


def default_route(param: Parameter) -> tuple[bool, str]:
    """Whether `param` gets Muon, and why."""
    if len(param.shape) < 2:
        return False, "fewer than two dimensions"
    if _HEAD.search(param.name):
        return False, "named as the output head"
    if _EMBEDDING.search(param.name):
        return False, "named as an embedding"
    return True, {2: "a matrix", 3: "a batch of matrices"}.get(len(param.shape), "a kernel")
