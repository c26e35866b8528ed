# Branches from a checkpoint with other weights. Rows that the run has seen come only after those it hasn't.
#   mixprep mix examples/configs/main_replay.yaml --out out/main_replay
#   mixprep mix examples/configs/continued/anneal.yaml --out out/anneal
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
select: by_content
unit: trained_tokens
holdout: 5%                       # as in the first mixture, so that the same rows stay out of training
dedup: true

after:
  path: ../../../out/main_replay  # the mixture that was trained on
  step: 10                        # the checkpoint's step

total: 8K
max_epochs: 2                     # over both runs
sources:                          # a source that is left out here can come back in a later mixture
  - {name: chats, path: ../../data/chats.jsonl, weight: 0.2}
  - {name: math, path: ../../data/math.jsonl, weight: 0.8}

index: {strategy: pack, pack_length: 1024, batch_size: 2}
