# A new task, with some earlier data replayed so that the model doesn't forget it.
#   mixprep mix examples/configs/main_replay.yaml --out out/main_replay --visualize
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0
select: by_content                # a sample that stays the same when a file grows or is reordered
unit: trained_tokens              # what the shares count: rows, tokens or trained_tokens
holdout: 5%                       # each source gives this share of its rows to `validation`
dedup: true

sources:                          # paths start in this file's folder
  # The main part: as much as these two allow at 60 to 40, with no row twice.
  - {name: chats, path: ../data/chats.jsonl, weight: 0.6}
  - {name: math, path: ../data/math.jsonl, weight: 0.4}
  # Replay comes on top: a tenth of the main part's size. Its documents end as in pretraining.
  - {name: web, path: ../data/web.jsonl, replay: 10%, end_token: <|endoftext|>}

index: {strategy: bins, batch_size: 16}
