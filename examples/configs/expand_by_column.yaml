# A source for each value of a column, such as a language, with the small ones given more than their size.
#   mixprep mix examples/configs/expand_by_column.yaml --dry-run
#   mixprep mix examples/configs/expand_by_column.yaml --dry-run --set sources.web.alpha=1
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
select: by_content
unit: tokens
total: 30K

sources:
  - name: web
    path: ../data/web.jsonl
    expand_by: topic              # makes web.baking, web.cycling and so on. The file is tokenized once
    alpha: 0.3                    # weights go with size to this power: 1 is by size, and 0 is all alike
