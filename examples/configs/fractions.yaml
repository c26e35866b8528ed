# So much of each source. Each source has one amount, or none to take all of it.
#   mixprep mix examples/configs/fractions.yaml --out out/fractions
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0
select: by_content                # a sample that stays the same when a file grows or is reordered

sources:
  - {name: chats, path: ../data/chats.jsonl, fraction: 50%}    # a random half of its rows
  - {name: math, path: ../data/math.jsonl, epochs: 1.5}        # all rows once, and half of them again
  - {name: web, path: ../data/web.jsonl, rows: 40, select: first}
