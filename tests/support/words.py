"""A tokenizer that needs no download."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def tokenizer():
    """The words are the numbers up to 19, each its own index. 0 pads, and 1 ends a text."""
    words = Tokenizer(models.WordLevel({str(i): i for i in range(20)}, unk_token="2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made = PreTrainedTokenizerFast(tokenizer_object=words)
    made.pad_token, made.eos_token = "0", "1"
    return made
