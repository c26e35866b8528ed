# A starting point for a search of better weights. See docs/guides/weights.md.
#   mixprep sweep examples/configs/three_sources.yaml --runs 16 --total 200K --out out/swarm
tokenizer: openai-community/gpt2
unit: tokens
total: 200K                       # the real mixture, for which the runs of a sweep stand in
max_epochs: 4                     # with `total`, this caps each source's share
holdout: 10%                      # the validation split of every run

sources:
  - {name: web, path: ../data/web.jsonl, weight: 0.7}
  - {name: posts, path: ../data/posts.jsonl, recipe: text, text_format: "{title}\n\n{post}", weight: 0.25}
  - {name: math, path: ../data/math.jsonl, recipe: text, text_format: "{question}\n{answer}", weight: 0.05}

index: {strategy: concat, pack_length: 128, batch_size: 8}
