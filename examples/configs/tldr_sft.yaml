# Supervised fine-tuning on TL;DR summaries.
#   mixprep mix examples/configs/tldr_sft.yaml --out out/tldr_sft
tokenizer: openai-community/gpt2
holdout: 5%                       # a validation split, chosen by content

sources:                          # paths start in this file's folder
  - name: posts
    path: ../data/posts.jsonl
    recipe: tldr                  # any option of `mixprep tokenize` fits here
    query_length: 512

index: {strategy: bins, batch_size: 16}
