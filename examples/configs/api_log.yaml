# A log of API calls. Each request repeats the dialogue so far, so only its response is trained.
#   mixprep mix examples/configs/api_log.yaml --out out/api_log
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
dedup: true                       # drops a call that was logged twice

sources:
  - path: ../data/api_log.jsonl
    holdout: 10%
