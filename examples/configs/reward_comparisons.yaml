# Pairs of summaries, for a reward model.
#   mixprep mix examples/configs/reward_comparisons.yaml --out out/reward
tokenizer: openai-community/gpt2

sources:
  - name: comparisons
    path: ../data/comparisons.jsonl
    recipe: comparisons
    holdout: 10%
    holdout_by: info.id           # a post has several comparisons: keep them all on one side

expect:                           # fail, in CI say, if the data is otherwise
  min_rows: 100
  max_dropped: 5%

index: {strategy: balanced, batch_size: 32}
