"""Other families of text encoder than BERT, tiny and with random weights."""

import pytest
import torch

import imm
from imm.models.text import text_classifier

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
FAMILIES = {
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
    "roberta": SIZES,
    "xlm-roberta": SIZES,
    "mpnet": SIZES,
    "electra": SIZES | {"embedding_size": 8},
    "deberta-v2": SIZES,
    "modernbert": SIZES | {"pad_token_id": 0},
    "t5": {"d_model": 16, "num_layers": 2, "num_heads": 2, "d_kv": 8, "d_ff": 32},
}


def texts(count):
    """Each is padded from 3 to 8 tokens, all of them one of its class's ten."""
    labels = torch.arange(count) % 2
    mask = (torch.arange(8) < torch.randint(3, 9, (count, 1))).long()
    tokens = 10 + 10 * labels[:, None] + torch.randint(10, (count, 8))
    return {"input_ids": tokens * mask, "attention_mask": mask}, labels


@pytest.mark.parametrize("family", FAMILIES)
def test_it_learns_and_padding_changes_neither_its_answers_nor_its_fisher(family):
    model = text_classifier(family, False, None, 2, {"model_type": family, "vocab_size": 30, **FAMILIES[family]})
    inputs, labels = texts(4)
    alone = [
        ({name: value[[row], :length] for name, value in inputs.items()}, labels[[row]])
        for row, length in enumerate(inputs["attention_mask"].sum(1).tolist())
    ]
    torch.testing.assert_close(model.eval()(**inputs), torch.cat([model(**one) for one, _ in alone]))
    torch.testing.assert_close(imm.estimate_fisher(model, [(inputs, labels)]), imm.estimate_fisher(model, alone))

    train, validation, test = (imm.from_tensors(*texts(count)) for count in (96, 16, 40))
    imm.learn_task(model, None, ["a", "b"], train, validation, imm.Training(1), pretrained=True)
    assert imm.score(model, test).accuracy > 0.85
