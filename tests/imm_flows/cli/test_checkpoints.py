import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import load_file, save_file

import imm
from imm.models.builtin import mlp
from imm.models.catalogue import build_model
from imm_flows import cli

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "card", "lost", "fee"]
Classifier = transformers.BertForSequenceClassification


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.csv").write_text("text,label\ncard lost,a\nfee,b\nlost fee card,a\ncard fee,b\n")


def run(line):
    result = CliRunner().invoke(cli.imm, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def bert(folder, classes="ab", words=WORDS, kind=Classifier, **saving):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = kind(transformers.BertConfig(vocab_size=len(words), id2label=dict(enumerate(classes)), **sizes))
    model.save_pretrained(folder, **saving)
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    return model.state_dict()


def test_folders_merge_by_class_name_into_a_folder_that_transformers_loads():
    first, second = bert("first", "ab"), bert("second", "cb", max_shard_size="5KB")
    assert "by mean" in run("merge first second --out both")
    model = Classifier.from_pretrained("both")
    assert model.config.id2label == {0: "a", 1: "b", 2: "c"}
    (a, b), (c, other_b) = first["classifier.weight"], second["classifier.weight"]
    torch.testing.assert_close(model.classifier.weight.data, torch.stack([a, (b + other_b) / 2, c]))
    assert transformers.AutoTokenizer.from_pretrained("both")("fee")["input_ids"] == [2, 7, 3]


def test_measured_folders_merge_by_their_fisher_until_one_changes():
    states, name = [bert("first"), bert("second")], "bert.pooler.dense.weight"
    run("measure first texts.csv")
    with pytest.raises(imm.ImmError, match="second has not been measured"):
        run("merge first second --out both")
    assert "Measured 4 examples" in run("measure second texts.csv")
    assert "by cov" in run("merge first second --out cov")
    run("merge first second --method mode --out mode")
    fishers = [imm.Posterior.load(f"{folder}/imm.statistics").fisher for folder in ("first", "second")]
    wanted = imm.merge(list(map(imm.Posterior, states, fishers, strict=True)), "mode").mean[name]
    torch.testing.assert_close(Classifier.from_pretrained("mode").state_dict()[name], wanted)
    bert("second")
    with pytest.raises(imm.ImmError, match="changed since it was measured"):
        run("merge first second --out stale")


def test_task_vectors_start_from_an_encoder_without_a_head():
    base, first, second = bert("base", kind=transformers.BertModel), bert("first"), bert("second")
    run("merge first second --method task-arithmetic --scale 1 --base base --out both")
    merged, name, head = load_file("both/model.safetensors"), "bert.pooler.dense.weight", "classifier.weight"
    torch.testing.assert_close(merged[name], first[name] + second[name] - base["pooler.dense.weight"])
    torch.testing.assert_close(merged[head], (first[head] + second[head]) / 2)


def test_adapter_folders_of_different_ranks_merge_as_their_updates():
    bert("base", kind=transformers.BertModel)
    states = []
    for rank in (1, 2):
        config = peft.LoraConfig(task_type="SEQ_CLS", r=rank, target_modules=["query"], init_lora_weights=False)
        model = peft.get_peft_model(Classifier.from_pretrained("base", id2label=dict(enumerate("xyz"))), config)
        model.save_pretrained(f"rank{rank}")
        states.append(model.merge_and_unload().state_dict())
    run("measure rank1 texts.csv")
    run("merge rank1 rank2 --method mean --out both")
    wanted = {name: (states[0][name] + states[1][name]) / 2 for name in states[0]}
    torch.testing.assert_close(dict(Classifier.from_pretrained("both").state_dict()), wanted)


def test_state_dicts_are_measured_and_merged_under_their_own_names(tmp_path):
    (tmp_path / "rows.py").write_text(
        "import torch\n"
        "def make():\n"
        "    return torch.utils.data.TensorDataset(torch.arange(18.0).view(6, 3).sin(), torch.arange(6) % 2)\n"
    )
    models, batches = [mlp([3], 5, [4]) for _ in range(2)], [(torch.arange(18.0).view(6, 3).sin(), torch.zeros(6))]
    torch.save({"epoch": 3, "model": torch.nn.DataParallel(models[0]).state_dict()}, "first.pt")
    save_file(models[1].state_dict(), "second.safetensors")
    for file in ("first.pt", "second.safetensors"):
        run(f"measure {file} rows.py:make --model mlp --option hidden=[4] --estimator exact")
    run("merge first.pt second.safetensors --method mode --out both.pt")
    wanted = imm.merge([imm.Posterior(one.state_dict(), imm.estimate_fisher(one, batches)) for one in models])
    torch.testing.assert_close(torch.load("both.pt"), dict(wanted.mean))
    with pytest.raises(imm.ImmError, match="how this model's inputs were prepared"):
        run("measure first.pt texts.csv --model mlp")


def test_a_timm_checkpoint_is_measured_on_a_folder_of_images(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.effect_noise((20, 20), 50).save("photos/one.png")
    torch.save(build_model("test_resnet", None, 3, {"num_classes": 3}).state_dict(), "net.pt")
    run("measure net.pt photos --model test_resnet")
    assert imm.Posterior.load("net.pt.statistics").fisher["fc.bias"].shape == (3,)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("first other-words --out both", "vocabularies differ"),
        ("first encoder --out both", "BertForSequenceClassification and a BertModel"),
        ("first first/model.safetensors --out both", "one kind"),
        ("first absent --out both", "absent does not exist"),
        ("first/model.safetensors first/model.safetensors --out first/model.safetensors", "one of the inputs"),
        ("first first --out texts.csv", "exists already"),
        ("first first --method ties --out both", "needs `base`"),
    ],
)
def test_refusals_write_nothing(tmp_path, line, message):
    bert("first"), bert("other-words", words=WORDS[::-1]), bert("encoder", kind=transformers.BertModel)
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    with pytest.raises(imm.ImmError, match=message):
        run(f"merge {line}")
    assert before == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
