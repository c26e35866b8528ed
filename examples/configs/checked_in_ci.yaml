# Fails, with a list of reasons, unless the mixture is exactly the one that was reviewed.
#   mixprep mix examples/configs/checked_in_ci.yaml --dry-run --json
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
select: by_content
unit: trained_tokens

sources:
  - {name: chats, path: ../data/chats.jsonl, weight: 0.6, expect: {min_rows: 250}}
  - {name: math, path: ../data/math.jsonl, weight: 0.4}

expect:
  identity: f84d4be35168ddda22cf8ea91e68eba5   # as printed; it changes with any row, mask or order
  no_warnings: true
  max_dropped: 1%                 # of each source
