"""A tiny language model whose loss is the mean over the tokens that are not padding."""

import mindspore as ms
import numpy as np
from mindspore import Parameter, nn, ops

VOCABULARY = 5


class Bigram(nn.Cell):
    def __init__(self):
        super().__init__()
        table = np.random.default_rng(0).normal(size=(VOCABULARY, VOCABULARY))
        self.table = Parameter(table.astype(np.float32), "table")
        self.gain = Parameter(np.ones(16, np.float32), "gain")

    def construct(self, tokens, mask, scale=1.0):
        gain = self.gain[: tokens.shape[1]].reshape(1, -1)
        errors = (ops.gather(self.table, tokens, 0) ** 2).sum(-1) * gain
        count = mask.sum()
        return {"loss": (errors * mask).sum() / count.astype(ms.float32) * scale, "tokens": count}


def sentences(*lengths, seed=0):
    """Tokens, padded to the longest, and their mask."""
    width = max(*lengths, 1)
    tokens = np.random.default_rng(seed).integers(0, VOCABULARY, (len(lengths), width), np.int32)
    return tokens, (np.arange(width) < np.array(lengths)[:, None]).astype(np.float32)


def whole_batch(table, batches):
    """The mean loss over all tokens of `batches`, and its gradient for the table, by hand."""
    tokens = np.concatenate([tokens[mask > 0] for tokens, mask in batches])
    shares = np.bincount(tokens, minlength=VOCABULARY)[:, None] / len(tokens)
    return float((shares * table**2).sum()), 2 * shares * table
