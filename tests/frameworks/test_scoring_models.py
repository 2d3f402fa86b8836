"""`predict` on what Transformers' models and pipelines really give. They are tiny, with random weights."""

import pytest

SET_UP = """
import transformers as hf
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"a b c d e f g h".split()]
tokenizer = hf.BertTokenizerFast(vocab={word: number for number, word in enumerate(WORDS)})
torch.manual_seed(0)
def bert(**labels):
    small = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, initializer_range=1.0)
    return hf.BertConfig(vocab_size=len(WORDS), **small, **labels)
texts = [""] * 3 + ["a b c", "h g", "d d e f"]
rows = spark.createDataFrame(list(enumerate(texts)), "id long, text string").coalesce(1)
rows = rows.selectExpr("*", "array(id + 1, 7, 8) as ids")
ids = torch.tensor([[number + 1, 7, 8] for number in range(6)])
def scored(*args, **options):
    return [row.asDict(True)["prediction"] for row in predict(*args, **options).orderBy("id").collect()]
def plain(value):
    if hasattr(value, "items"): return {name: plain(each) for name, each in value.items() if each is not None}
    if hasattr(value, "tolist"): return plain(value.tolist())
    if isinstance(value, list): return [plain(each) for each in value]
    return value
def is_close(one, other):
    if isinstance(one, dict): return one.keys() == other.keys() and all(is_close(one[key], other[key]) for key in one)
    if isinstance(one, list): return len(one) == len(other) and all(map(is_close, one, other))
    return abs(one - other) < 1e-3 if isinstance(one, float) else one == other
"""
CASES = {
    "classification": """
        pipe = hf.pipeline("text-classification", hf.BertForSequenceClassification(bert()).eval(), tokenizer=tokenizer)
        got, expected = scored(pipe, rows, "text"), pipe(texts)
    """,
    "NER, whose first rows have no entity": """
        tagger = hf.BertForTokenClassification(bert(id2label={0: "B-X", 1: "B-Y"})).eval()
        pipe = hf.pipeline("token-classification", tagger, tokenizer=tokenizer, aggregation_strategy="simple")
        got, expected = scored(pipe, rows, "text"), pipe(texts)
        assert expected[0] == [] != expected[3]
    """,
    "a language model's output, and generation": """
        gpt = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=13, n_embd=8, n_layer=1, n_head=1, eos_token_id=0)).eval()
        def generate(tokens): return gpt.generate(tokens, max_new_tokens=2, min_new_tokens=2, pad_token_id=0)
        got = [scored(gpt, rows, "ids"), scored(generate, rows, "ids")]
        expected = [[{"logits": each} for each in gpt(ids).logits], generate(ids)]
    """,
    "embeddings": """
        encoder = hf.BertModel(bert()).eval()
        got, output = scored(encoder, rows, {"input_ids": "ids"}), encoder(ids)
        expected = [{name: output[name][row] for name in output} for row in range(6)]
    """,
    "hidden states, before and after the notebook has asked for them": """
        config = hf.DistilBertConfig(vocab_size=13, dim=8, n_layers=2, n_heads=1, hidden_dim=8)
        small = hf.DistilBertForMaskedLM(config).eval()
        def middle(tokens): return small(tokens, output_hidden_states=True).hidden_states[1]
        got, expected = [scored(middle, rows, "ids")], [middle(ids)] * 2
        got.append(scored(middle, rows, "ids"))
    """,
    "detection": """
        small = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
        config = hf.YolosConfig(**small, image_size=[16, 16], num_detection_tokens=3)
        detector = hf.YolosForObjectDetection(config).eval()
        def detect(numbers):
            found = detector(numbers.float().view(-1, 1, 1, 1).expand(-1, 3, 16, 16))
            scores, labels = found.logits.softmax(-1).max(-1)
            parts = zip(numbers, scores, labels, found.pred_boxes)
            return [{"scores": s[: n // 2], "labels": l[: n // 2], "boxes": b[: n // 2]} for n, s, l, b in parts]
        got, expected = scored(detect, rows, "id"), detect(torch.arange(6))
    """,
}


@pytest.mark.spark
def test_predict_gives_what_the_model_gives(on_spark):
    kernel = on_spark.kernel
    kernel.run(SET_UP)
    for name, cell in CASES.items():
        kernel.run(cell)
        assert kernel.value("is_close(plain(got), plain(expected))"), (name, kernel.value("got, plain(expected)"))
