# Rejection sampling: the best of several generations for each prompt, with a system prompt.
#   mixprep mix examples/configs/best_generation.yaml --out out/best
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
system: Work it out step by step.

sources:
  - path: ../data/generations.jsonl
    candidates: samples           # an answer that was cut off is never the best
    score: reward
    where: pass_rate > 0          # the best of four wrong answers is still wrong
    holdout: 10%
