"""Text to token ids, fast, and equal to what `AutoTokenizer` gives.

`loading` asks transformers (`hf_tokenizer`) to describe a tokenizer as a `spec`. From that, `encoder` gives
recipes an `Encoder`, which runs a `fast` engine under a `guard` that compares it with the `reference`.
"""
