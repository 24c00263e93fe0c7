import pytest

from tests.ecosystem.runs import WORDS


@pytest.fixture
def tokenizer(monkeypatch):
    import datasets
    import transformers

    # Some versions of dill cannot hash pyarrow's tables.
    monkeypatch.setattr(datasets.arrow_dataset, "generate_fingerprint", lambda _: "0")
    return transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)}, eos_token="[SEP]")
