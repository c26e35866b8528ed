# Pairs for DPO: the best generation for each prompt against the worst.
#   mixprep mix examples/configs/generation_pairs.yaml --out out/pairs
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
system: Work it out step by step.
keep_text: true                   # DPOTrainer tokenizes for itself

sources:
  - path: ../data/generations.jsonl
    recipe: preference
    candidates: samples
    score: reward
    min_margin: 0.4               # closer pairs are dropped, as small_margin
    holdout: 10%
